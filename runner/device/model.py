"""The back end that runs a bundle on a phone."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from phi_qnn.errors import PhiQnnError
from phi_qnn.export.bundle import Bundle
from phi_qnn.runner.device.adb import Phone
from phi_qnn.runner.device.deployment import LONG_PROGRAM, PROGRAM, Deployment
from phi_qnn.runner.device.stock_runner import StockRunner
from phi_qnn.runner.model import Model, Timing
from phi_qnn.static_model.rope import table_offset
from phi_qnn.static_model.tokenizer import Tokenizer


class DeviceModel(Model):
    """Each call starts the runner afresh, so the phone keeps nothing between two calls."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        serial: str | None = None,
        host: str | None = None,
        build_folder: str | os.PathLike[str] | None = None,
        skip_push: bool = False,
    ) -> None:
        manifest = bundle.manifest
        manifest.compiled()
        phone = Phone.find(serial, host)
        tokenizer = Tokenizer(bundle.tokenizer_folder())
        super().__init__(manifest.architecture, manifest.shape, tokenizer)
        build = Path(build_folder) if build_folder else None
        self._deployment = Deployment(bundle, tokenizer, phone, build, skip_push)
        self._runner = StockRunner(self._deployment.folder, manifest, self._deployment.ids)
        self._boundary = self.architecture.rope_boundary(self.shape) or self.shape.max_seq_len

    def close(self) -> None:
        self._deployment.close()

    @property
    def max_logits_tokens(self) -> int:
        return self.shape.max_seq_len - self.shape.decode_rows

    def _logits(self, ids: list[int]) -> torch.Tensor:
        if len(ids) > self.max_logits_tokens:
            raise PhiQnnError(
                f"The phone's runner gives logits for at most {self.max_logits_tokens} tokens "
                f"with this bundle, not {len(ids)}. Pass fewer."
            )
        return self._runner.logits(self._prepared_program(ids), ids)

    def _continue(
        self, ids: list[int], count: int, temperature: float, timing: Timing
    ) -> Iterator[int]:
        # One token past LongRoPE's boundary, the long program takes over and reads it all again.
        before = min(count, self._boundary + 1 - len(ids)) if len(ids) <= self._boundary else count
        tokens, taken = self._run(ids, before, temperature)
        timing.passes, timing.prefill_seconds = taken.passes, taken.prefill_seconds
        timing.decode_seconds = taken.decode_seconds
        yield from tokens
        ids = ids + tokens
        if len(tokens) == before < count and len(ids) <= self.shape.max_prompt_tokens:
            tokens, taken = self._run(ids, count - before, temperature)
            timing.passes += taken.passes
            timing.decode_seconds += taken.prefill_seconds + taken.decode_seconds
            yield from tokens

    def _run(self, ids: list[int], count: int, temperature: float) -> tuple[list[int], Timing]:
        tokens, timing = self._runner.generate(self._prepared_program(ids), ids, count, temperature)
        stops = [n for n, token in enumerate(tokens, 1) if token in self.tokenizer.stop_ids]
        kept = tokens[: min([count, *stops])]
        if len(kept) < len(tokens):
            # The runner went on for longer. Speeds stay true if its work is cut in proportion.
            timing.passes = math.ceil(timing.passes * (len(kept) - 1) / (len(tokens) - 1))
            timing.decode_seconds *= (len(kept) - 1) / (len(tokens) - 1)
        return kept, timing

    def _prepared_program(self, ids: list[int]) -> str:
        program = LONG_PROGRAM if table_offset(self.architecture, self.shape, len(ids)) else PROGRAM
        self._deployment.prepare(program)
        return program
