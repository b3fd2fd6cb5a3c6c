"""The compiled program on Qualcomm's NPU emulator, in a worker process."""

import weakref

import numpy as np
import torch
from torch import Tensor

from phi_qnn.configs.shape import DECODE_METHOD, PREFILL_METHOD
from phi_qnn.export.bundle import Bundle
from phi_qnn.export.slots import MASK_VISIBLE
from phi_qnn.export.twin import emulator_programs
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
        self._programs = emulator_programs(bundle)
        self._logits = bundle.part(HEAD).encodings[HEAD]
        logs = scratch(bundle.folder, "logs")
        logs.mkdir(exist_ok=True)
        self._worker = Worker("The emulator", logs / "emulator.log", _REMEDY)
        self._finalizer = weakref.finalize(self, self._worker.close)

    def close(self) -> None:
        self._finalizer()

    def run(self, call: Call) -> tuple[Tensor, list[Cache[Tensor]]]:
        methods, count = self._manifest.shape.methods, len(call.tokens)
        method = PREFILL_METHOD if call.prefill and PREFILL_METHOD in methods else DECODE_METHOD
        program = self._programs[bool(call.table_offset)]
        inputs = self._padded_inputs(call, methods[method])
        outputs = self._worker.call("phi_qnn.export.runtime:execute", program, method, inputs)
        logits, *entries = (torch.from_numpy(output.astype(np.int32)) for output in outputs)
        layers = len(entries) // 2
        return (
            (logits[0, :count] - self._logits.zero_point) * self._logits.scale,
            [Cache(keys, values) for keys, values in zip(entries[:layers], entries[layers:])],
        )

    def _padded_inputs(self, call: Call, rows: int) -> list[np.ndarray]:
        architecture, context = self._manifest.architecture, self._manifest.shape.max_seq_len
        count, slots = len(call.tokens), context - rows
        past = call.mask.shape[1] - count
        tokens, positions = np.zeros((2, 1, rows), np.int32)
        tokens[0, :count], positions[0, :count] = call.tokens, call.positions
        mask = np.zeros((1, 1, rows, context), np.uint16)
        visible = call.mask.numpy() * MASK_VISIBLE
        mask[0, 0, :count, :past] = visible[:, :past]
        mask[0, 0, :count, slots : slots + count] = visible[:, past:]
        leading = (architecture.layers, 1, architecture.kv_heads)
        dtype = f"uint{self._manifest.recipe.cache_bits}"
        keys = np.zeros((*leading, architecture.head_size, slots), dtype)
        values = np.zeros((*leading, slots, architecture.head_size), dtype)
        for layer, cache in enumerate(call.caches or ()):
            keys[layer, ..., :past], values[layer, :, :, :past] = cache
        return [tokens, mask, positions, *keys, *values]
