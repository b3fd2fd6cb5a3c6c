"""Quantizing a checkpoint one part at a time, scoring a held-out sample along the way."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from phi_qnn.configs.files import Record
from phi_qnn.configs.recipe import Recipe
from phi_qnn.configs.shape import Shape
from phi_qnn.errors import BrokenModelError, PhiQnnError
from phi_qnn.quantize.calibrator import Calibrator
from phi_qnn.quantize.divergence import kl_by_token
from phi_qnn.quantize.part import part_file, write_tensors
from phi_qnn.quantize.simulator import SimulatedOps
from phi_qnn.quantize.transforms import ResidualBasis, transform_block_
from phi_qnn.static_model.architecture import EMBEDDING, HEAD, Architecture
from phi_qnn.static_model.checkpoint import Checkpoint
from phi_qnn.static_model.decoder import Attention
from phi_qnn.static_model.float_ops import FloatOps
from phi_qnn.static_model.windows import cut_windows, run_part, window_attention

CALIBRATION_TOKENS = 4096
HELD_OUT_TOKENS = 256
_CALIBRATION_LIMITS = range(16, 32768 + 1)
_WINDOW = 128
_POSITIONS = 8192
# The rescaling transforms look at the starts of a few windows: the loudest tokens come first.
_PROBE_WINDOWS, _PROBE_LENGTH = 8, 32


def check_calibration_length(tokens: int) -> None:
    if tokens not in _CALIBRATION_LIMITS:
        raise PhiQnnError(
            f"Cannot calibrate on {tokens} tokens. Give --calib and --calib-tokens from "
            f"{_CALIBRATION_LIMITS[0]} to {_CALIBRATION_LIMITS[-1]} tokens."
        )


def calibration_shape(architecture: Architecture) -> Shape:
    """Calibration ignores the export's shape, so that one set of weights serves any."""
    return Shape(model_mode="kv", max_seq_len=min(architecture.max_positions, _POSITIONS))


class HeldOutScore(Record):
    tokens: int
    kl: float
    top1: float


@dataclass
class Quantizer:
    checkpoint: Checkpoint
    recipe: Recipe
    calibration_ids: list[int]
    held_out_ids: list[int]
    first_tokens: list[int]
    """Those that prompts begin with. The first token sets a model's largest activations."""
    folder: Path
    """Takes the parts, and the hidden states from which a stopped run goes on."""

    def __post_init__(self) -> None:
        self.architecture = architecture = self.checkpoint.architecture
        self.basis = ResidualBasis(architecture, self.recipe)
        self.shape = calibration_shape(architecture)
        context = self.shape.max_seq_len
        calibration = cut_windows(self.calibration_ids, min(context, _WINDOW))
        self._probe_stride = -(-len(calibration) // _PROBE_WINDOWS)
        for window, token in zip(calibration[:: self._probe_stride], self.first_tokens):
            window[0] = token
        held_out = cut_windows(self.held_out_ids, min(context, _WINDOW))
        self._first_state = {
            "calibration": calibration,
            "original": held_out,
            "simulated": held_out,
            "done": torch.tensor(0),
        }
        self.calibration_tokens = calibration.numel()
        count, length = calibration.shape
        # Windows are spread over the context, so that the ranges hold at every position.
        starts = torch.linspace(0, context - length, count).long()
        self._attentions = [
            window_attention(architecture, self.shape, length, starts),
            window_attention(architecture, self.shape, min(length, _PROBE_LENGTH)),
            window_attention(architecture, self.shape, held_out.shape[1]),
        ]

    def run(self) -> Iterator[str]:
        """Yield each part's name once its file is whole, and fail if the result is broken."""
        state = load_file(self._state_file) if self._state_file.exists() else self._first_state
        for index, part in enumerate(self.architecture.parts):
            if index >= state["done"]:
                state = self._quantize_somewhere(part, state)
                write_tensors(self._state_file, state, {})
            yield part
        if not (kl := self.score().kl) <= self.recipe.max_kl:
            raise BrokenModelError(
                f"The quantized model is broken: its KL on held-out text is {kl:.3g}, over the "
                f"recipe's max_kl of {self.recipe.max_kl:g}. Use a recipe with more bits, or "
                "longer and more varied calibration text."
            )

    def score(self) -> HeldOutScore:
        """From the untouched checkpoint in float to the simulator, after the last part."""
        state = load_file(self._state_file)
        kl, top1 = (float(state[key].mean()) for key in ("kl", "top1"))
        return HeldOutScore(tokens=state["kl"].numel(), kl=kl, top1=top1)

    @property
    def _state_file(self) -> Path:
        return self.folder / "state.safetensors"

    def _quantize_somewhere(self, part: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
        if torch.cuda.is_available():
            # A card may be too small for this part, or too old for torch.
            with suppress(torch.OutOfMemoryError, torch.AcceleratorError):
                return self._quantize(part, state, "cuda")
        return self._quantize(part, state, "cpu")

    @torch.inference_mode()
    def _quantize(self, part: str, state: dict[str, Tensor], device: str) -> dict[str, Tensor]:
        def run(ops: FloatOps, x: Tensor, attention: Attention[Tensor]) -> Tensor:
            return run_part(ops, self.architecture, part, x, attention)

        state = {key: tensor.to(device) for key, tensor in state.items()}
        for_calibration, for_probe, for_held_out = (
            Attention(*(tensor.to(device) for tensor in tables)) for tables in self._attentions
        )
        weights = {name: w.to(device) for name, w in self.checkpoint.weights(part).items()}
        original = run(FloatOps(weights), state["original"], for_held_out)
        self.basis.change_(weights)
        if part not in (EMBEDDING, HEAD):
            sample = state["calibration"][:: self._probe_stride, :, :_PROBE_LENGTH]
            transform_block_(weights, self.architecture, self.recipe, sample, for_probe)
        calibrator = Calibrator(part, weights, self.recipe)
        calibration = run(calibrator, state["calibration"], for_calibration)
        quantized = calibrator.part
        quantized.write(self.folder / part_file(part))
        simulated = run(SimulatedOps(quantized), state["simulated"], for_held_out)
        done = {"done": state["done"] + 1}
        if part == HEAD:
            top1 = (original.argmax(-1) == simulated.argmax(-1)).float()
            return done | {"kl": kl_by_token(original, simulated), "top1": top1}
        return done | {"calibration": calibration, "original": original, "simulated": simulated}
