"""The decoder on torch: in float, or as the simulator."""

from collections.abc import Callable

import torch
from torch import Tensor

from phi_qnn.configs.shape import Shape
from phi_qnn.runner.session import Call
from phi_qnn.static_model import decoder
from phi_qnn.static_model.architecture import EMBEDDING, HEAD, Architecture
from phi_qnn.static_model.float_ops import FloatOps


class TorchBackend:
    def __init__(
        self,
        architecture: Architecture,
        shape: Shape,
        ops_of: Callable[[str], FloatOps],
        rope: FloatOps,
        prompt_rows: int,
    ) -> None:
        self.architecture = architecture
        self.prompt_rows = prompt_rows
        self._window = architecture.window(shape)
        self._ops = {part: ops_of(part) for part in architecture.parts}
        self._rope = rope

    def run(self, call: Call) -> tuple[Tensor, list[decoder.Cache[Tensor]]]:
        architecture, positions = self.architecture, call.positions[None]
        table_rows, entries = positions + call.table_offset, []
        with torch.inference_mode():
            mask = call.mask[None, None]
            attention = decoder.locate(self._rope, mask, positions, table_rows, self._window)
            x = self._ops[EMBEDDING].embed(call.tokens[None])
            for layer, part in enumerate(architecture.blocks):
                cache = call.caches[layer] if call.caches else None
                x, new = decoder.block(self._ops[part], architecture, x, attention, cache)
                entries.append(new)
            return decoder.head(self._ops[HEAD], architecture, x)[0, 0], entries

    def close(self) -> None:
        pass
