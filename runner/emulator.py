"""The compiled program on Qualcomm's NPU emulator, in a worker process."""

import weakref
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from phi_qnn.configs.shape import DECODE_METHOD, PREFILL_METHOD
from phi_qnn.export import slots
from phi_qnn.export.bundle import Bundle
from phi_qnn.export.twin import emulator_stages
from phi_qnn.export.worker import Worker
from phi_qnn.export.workspace import scratch
from phi_qnn.runner.session import Call
from phi_qnn.static_model.architecture import HEAD
from phi_qnn.static_model.decoder import Cache

_REMEDY = "Close other programs to free memory, or use --on simulator."


class EmulatorBackend:
    def __init__(self, bundle: Bundle) -> None:
        self._manifest = bundle.manifest
        self.prompt_rows = bundle.manifest.shape.prompt_rows
        self._stages = emulator_stages(bundle)
        self._logits = bundle.part(HEAD).encodings[HEAD]
        self._log = scratch(bundle.folder, "logs") / "emulator.log"
        self._log.parent.mkdir(exist_ok=True)
        self._running = ExitStack()
        self._worker: Worker | None = None
        weakref.finalize(self, self._running.close)

    def close(self) -> None:
        self._running.close()
        self._worker = None

    def run(self, call: Call) -> tuple[Tensor, list[Cache[Tensor]]]:
        architecture, methods = self._manifest.architecture, self._manifest.shape.methods
        count = len(call.tokens)
        method = PREFILL_METHOD if call.prefill and PREFILL_METHOD in methods else DECODE_METHOD
        names = slots.method_inputs(architecture, architecture.parts)
        arrays = dict(zip(names, self._padded_inputs(call, methods[method])))
        for stage in self._stages:
            inputs = [arrays[slot] for slot in slots.method_inputs(architecture, stage.parts)]
            outputs = self._execute(stage.programs[bool(call.table_offset)], method, inputs)
            arrays |= zip(slots.method_outputs(stage.parts), outputs)
        logits, *entries = (
            torch.from_numpy(arrays[slot].astype(np.int32))
            for slot in slots.method_outputs(architecture.parts)
        )
        layers = len(entries) // 2
        return (
            (logits[0, :count] - self._logits.zero_point) * self._logits.scale,
            [Cache(keys, values) for keys, values in zip(entries[:layers], entries[layers:])],
        )

    def _execute(self, program: Path, method: str, inputs: list[np.ndarray]) -> list[np.ndarray]:
        if self._worker is None:
            self._worker = self._running.enter_context(Worker("The emulator", self._log, _REMEDY))
        outputs = self._worker.call("phi_qnn.export.runtime:execute", program, method, inputs)
        if len(self._stages) > 1:
            self.close()  # to make room for the next stage
        return outputs

    def _padded_inputs(self, call: Call, rows: int) -> list[np.ndarray]:
        architecture, context = self._manifest.architecture, self._manifest.shape.max_seq_len
        count, room = len(call.tokens), context - rows
        past = call.mask.shape[1] - count
        tokens, positions = np.zeros((2, 1, rows), np.int32)
        tokens[0, :count], positions[0, :count] = call.tokens, call.positions
        mask = np.zeros((1, 1, rows, context), np.uint16)
        visible = call.mask.numpy() * slots.MASK_VISIBLE
        mask[0, 0, :count, :past] = visible[:, :past]
        mask[0, 0, :count, room : room + count] = visible[:, past:]
        leading = (architecture.layers, 1, architecture.kv_heads)
        dtype = f"uint{self._manifest.recipe.cache_bits}"
        keys = np.zeros((*leading, architecture.head_size, room), dtype)
        values = np.zeros((*leading, room, architecture.head_size), dtype)
        for layer, cache in enumerate(call.caches or ()):
            keys[layer, ..., :past], values[layer, :, :, :past] = cache
        return [tokens, mask, positions, *keys, *values]
