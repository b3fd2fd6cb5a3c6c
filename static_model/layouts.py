"""Where each of the decoder's tensors lies in a checkpoint of each layout."""

from dataclasses import dataclass

from phi_qnn.static_model.architecture import EMBEDDING, HEAD, Architecture

EMBEDDING_TENSOR = "model.embed_tokens.weight"
HEAD_TENSOR = "lm_head.weight"

_LLAMA = {
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "o": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "q_norm": "self_attn.q_layernorm",
    "k_norm": "self_attn.k_layernorm",
    "final_norm": "model.norm",
    EMBEDDING: "model.embed_tokens",
    HEAD: "lm_head",
}
_MODULES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "phi3": _LLAMA
    | dict.fromkeys("qkv", "self_attn.qkv_proj")
    | dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
    "phi": _LLAMA
    | {
        "o": "self_attn.dense",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
        "final_norm": "model.final_layernorm",
    },
}


@dataclass
class StoredTensor:
    """A checkpoint's tensor: the decoder's tensors that are stacked in it, and their rows."""

    rows: dict[str, int]
    columns: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.rows.values()), *self.columns)


def stored_tensors(layout: str, architecture: Architecture, part: str) -> dict[str, StoredTensor]:
    prefix = "" if part in (EMBEDDING, HEAD) else f"model.{part}."
    stored: dict[str, StoredTensor] = {}
    for name, (rows, *columns) in _shapes(architecture, part).items():
        module, kind = name.split(".")
        source = f"{prefix}{_MODULES[layout][module]}.{kind}"
        stored.setdefault(source, StoredTensor({}, tuple(columns))).rows[name] = rows
    return stored


def _shapes(architecture: Architecture, part: str) -> dict[str, tuple[int, ...]]:
    norms = {}
    if part == HEAD:
        norms["final_norm"] = architecture.hidden_size
    elif part != EMBEDDING:
        norms["attention_norm"] = architecture.hidden_size
        if not architecture.parallel_block:
            norms["mlp_norm"] = architecture.hidden_size
        if architecture.qk_norm:
            norms["q_norm"] = norms["k_norm"] = architecture.head_size
    kinds = ("weight", "bias") if architecture.layer_norm else ("weight",)
    shapes: dict[str, tuple[int, ...]] = {
        f"{norm}.{kind}": (size,) for norm, size in norms.items() for kind in kinds
    }
    biased = (
        dict.fromkeys("qkvo", architecture.attention_bias)
        | dict.fromkeys(("gate", "up", "down"), architecture.mlp_bias)
        | {HEAD: architecture.head_bias}
    )
    for name, shape in architecture.matrices(part).items():
        shapes[f"{name}.weight"] = shape
        if biased.get(name):
            shapes[f"{name}.bias"] = shape[:1]
    return shapes
