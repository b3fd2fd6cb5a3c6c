"""One sequence on a host back end: its cache, its masks, and chunked prefill."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from phi_qnn.static_model.decoder import Cache
from phi_qnn.static_model.float_ops import FloatOps


class Call(NamedTuple):
    """One pass of the decoder. A back end with fixed shapes pads it."""

    prefill: bool
    tokens: Tensor
    positions: Tensor
    mask: Tensor
    """[tokens, past + tokens], true where a token may look."""
    caches: list[Cache[Tensor]] | None
    table_offset: int


class Backend(Protocol):
    prompt_rows: int

    def run(self, call: Call) -> tuple[Tensor, list[Cache[Tensor]]]:
        """Float logits [tokens, vocab], and each layer's new cache entries."""

    def close(self) -> None: ...


class Session:
    def __init__(self, backend: Backend, context: int, table_offset: int) -> None:
        self.backend = backend
        self.context = context
        self.table_offset = table_offset
        self.past = 0
        self._caches: list[Cache[Tensor]] | None = None
        self._new: list[Cache[Tensor]] = []

    def prefill(self, ids: Sequence[int]) -> Iterator[Tensor]:
        """Feed a prompt, and yield each chunk's logits while `past` is still the chunk's start."""
        rows = self.backend.prompt_rows
        slots = self.context - rows
        while self.past < len(ids):
            end = min(self.past + rows, len(ids))
            if self.past < slots < end < len(ids):
                end = slots  # a last chunk cannot start past the cache's last slot
            chunk = ids[self.past : end]
            yield self.run(chunk, range(-1, len(chunk) - 1), prefill=True)
            self.keep(range(len(chunk)))

    def run(self, tokens: Sequence[int], parents: Sequence[int], prefill: bool = False) -> Tensor:
        """Logits for a tree of tokens. Each follows the row `parents` names, or the past for -1."""
        among = torch.eye(len(tokens), dtype=torch.bool)
        for row, parent in enumerate(parents):
            if parent >= 0:
                among[row] |= among[parent]
        mask = torch.cat([among.new_ones(len(tokens), self.past), among], 1)
        positions = mask.sum(1) - 1
        call = Call(prefill, torch.tensor(tokens), positions, mask, self._caches, self.table_offset)
        logits, self._new = self.backend.run(call)
        return logits

    def keep(self, rows: Sequence[int]) -> None:
        """Add these rows of the last pass to the cache."""
        index = torch.tensor(rows)
        caches, ops = self._caches or [], FloatOps({})
        for layer, new in enumerate(self._new):
            kept = Cache(new.keys.index_select(3, index), new.values.index_select(2, index))
            if self._caches is None:
                caches.append(kept)
            else:
                caches[layer] = caches[layer].extended(ops, kept)
        self._caches = caches
        self.past += len(rows)

    def decode(self, token: int) -> Tensor:
        logits = self.run([token], [-1])[0]
        self.keep([0])
        return logits
