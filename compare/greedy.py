"""Where two greedy outputs part, found without generating from the original.

Up to that token both models have read the same text. So one pass of the original over the back
end's output finds it, and that pass can go a layer at a time.
"""

import torch
from torch import Tensor

from phi_qnn.compare.report import Parting
from phi_qnn.runner.model import Model

_PROMPT_TOKENS = 16


class GreedyRun:
    def __init__(self, model: Model, window: list[int], count: int) -> None:
        # One pass has one set of LongRoPE factors, so the run stays within the short ones.
        room = model.architecture.rope_boundary(model.shape) or model.shape.max_seq_len
        self._prompt = window[: min(_PROMPT_TOKENS, room // 2)]
        self._ids = model.generate(self._prompt, min(count, room - len(self._prompt))).token_ids
        self._tokenizer = model.tokenizer

    @property
    def probe(self) -> Tensor:
        """What the original has to read."""
        return torch.tensor(self._prompt + self._ids[:-1])

    def parting(self, original_tops: list[int]) -> Parting:
        wanted = original_tops[len(self._prompt) - 1 :]
        first = next((n for n, token in enumerate(self._ids) if token != wanted[n]), None)
        pieces = list(map(self._tokenizer.stream_decoder(self._prompt), self._ids))
        return Parting(
            prompt=self._tokenizer.decode(self._prompt),
            token_ids=self._ids,
            first_difference=first,
            shared_text="".join(pieces[:first]),
            later_text="" if first is None else "".join(pieces[first:]),
            original_token=None if first is None else self._tokenizer.decode([wanted[first]]),
        )
