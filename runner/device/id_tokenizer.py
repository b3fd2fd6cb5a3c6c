"""A tokenizer whose every piece spells its own id.

The runner writes only text, and tokenizing that again need not give the ids that the model chose.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from phi_qnn.runner.tokenizer_patch import write_tokenizer
from phi_qnn.static_model.tokenizer import Tokenizer

# Under this version the runner stops at this piece as well as at the tokenizer's end of text.
DECODER_MODEL_VERSION = "phi_4_mini"
STOP_PIECE = "<|end|>"


@dataclass(frozen=True)
class IdTokenizer:
    vocab_size: int
    end_of_turn: int
    end_of_text: int

    @classmethod
    def standing_in_for(cls, tokenizer: Tokenizer, vocab_size: int) -> Self:
        """The runner takes two stop ids, so it gets the likeliest. The host cuts at any other."""
        likeliest = []
        if tokenizer.exists:
            turn = tokenizer.encode_chat([{"role": "user", "content": "a"}])
            closing = [token for token in turn if token in tokenizer.stop_ids][:1]
            likeliest = [*closing, tokenizer.pretrained.eos_token_id]
        ranked = dict.fromkeys([*likeliest, *sorted(tokenizer.stop_ids)])
        stops = [token for token in ranked if token in tokenizer.stop_ids and token < vocab_size]
        # Ids past the logits are never sampled, and fill the places that are left.
        return cls(vocab_size, *[*stops, vocab_size, vocab_size + 1][:2])

    def write(self, folder: Path) -> None:
        stops = {self.end_of_turn: STOP_PIECE, self.end_of_text: f"<{self.end_of_text}>"}
        added = [{"id": token, "content": piece, "special": True} for token, piece in stops.items()]
        vocab = {f"<{token}>": token for token in range(self.vocab_size) if token not in stops}
        content = {"added_tokens": added, "model": {"type": "BPE", "vocab": vocab, "merges": []}}
        write_tokenizer(folder, content, {"eos_token": stops[self.end_of_text]})

    def read(self, text: str) -> list[int]:
        spelled = text.replace(STOP_PIECE, f"<{self.end_of_turn}>")
        return [int(token) for token in re.findall(r"<(\d+)>", spelled)]
