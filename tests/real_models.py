"""The numbers of the published Phis, and miniatures that keep their proportions."""

from fractions import Fraction
from typing import NamedTuple

import tiny


class Phi(NamedTuple):
    layout: str
    layers: int
    hidden: int
    wide: int
    heads: int
    kv_heads: int
    vocab: int
    positions: int
    window: int | None
    rope: str | None
    rotary_share: float = 1.0
    theta: float = 10000.0
    tied: bool = False

    def config(self):
        """Real but for LongRoPE's factors, which are made up."""
        values = {
            "model_type": self.layout,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.wide,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab,
            "max_position_embeddings": self.positions,
            "sliding_window": self.window,
            "partial_rotary_factor": self.rotary_share,
            "rope_theta": self.theta,
            "tie_word_embeddings": self.tied,
        }
        pairs = int(self.hidden // self.heads * self.rotary_share) // 2
        return values | (tiny.longrope(pairs, 4096, self.rope) if self.rope else {})


PHIS = {
    "phi_4_mini": Phi(
        "phi3", 32, 3072, 8192, 24, 8, 200064, 131072, 262144, "longrope", 0.75, tied=True
    ),
    "phi_4": Phi("phi3", 40, 5120, 17920, 40, 10, 100352, 16384, None, None, theta=250000.0),
    "phi_3_5_mini": Phi("phi3", 32, 3072, 8192, 32, 32, 32064, 131072, 262144, "longrope"),
    "phi_3_mini_4k": Phi("phi3", 32, 3072, 8192, 32, 32, 32064, 4096, 2047, None),
    "phi_3_mini_128k": Phi("phi3", 32, 3072, 8192, 32, 32, 32064, 131072, 262144, "su"),
    "phi_3_medium_4k": Phi("phi3", 40, 5120, 17920, 40, 10, 32064, 4096, 2047, None),
    "phi_3_medium_128k": Phi("phi3", 40, 5120, 17920, 40, 10, 32064, 131072, 131072, "su"),
    "phi_2": Phi("phi", 32, 2560, 10240, 32, 32, 51200, 2048, None, None, 0.4),
}
WINDOW, BOUNDARY = 7, 16


def write_miniature(folder, config):
    """Keeps the head size and ratio and all of RoPE. The window and the boundary come near."""
    ratio = Fraction(config["num_attention_heads"], config["num_key_value_heads"])
    heads = max(ratio.numerator, 2)
    values = config | tiny.SIZES
    values |= {
        "hidden_size": config["hidden_size"] // config["num_attention_heads"] * heads,
        "num_attention_heads": heads,
        "num_key_value_heads": int(heads / ratio),
    }
    if config.get("rope_scaling"):
        values["original_max_position_embeddings"] = BOUNDARY
    if config.get("sliding_window") == 2047:
        values["sliding_window"] = WINDOW
    return tiny.write_checkpoint(folder, **values)
