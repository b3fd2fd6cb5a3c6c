"""A part's first run, which rounds each matrix and fixes each encoding.

All calibration tokens arrive in one batch, so a site is settled when it is first reached, and
every later matrix is rounded against inputs that already carry the error made before it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from phi_qnn.configs.recipe import Recipe, WeightFormat
from phi_qnn.errors import BrokenModelError
from phi_qnn.quantize import integer_matmul
from phi_qnn.quantize.encoding import FIXED, SUM_UNIT, Encoding
from phi_qnn.quantize.part import QuantizedPart
from phi_qnn.quantize.rounding import Feedback, Rounded, plan_feedback, round_matrix
from phi_qnn.quantize.simulator import SimulatedOps
from phi_qnn.static_model.architecture import EMBEDDING, HEAD, Architecture
from phi_qnn.static_model.checkpoint import Weights
from phi_qnn.static_model.decoder import KEYS, OUTPUT, RESIDUAL, SCORES, VALUES
from phi_qnn.static_model.float_ops import FloatOps, linear

# One of the 16 bits is kept for text that is louder than the calibration sample.
_HEADROOM = 2.0
# A text's first token can be a thousand times as loud as the rest, but its peak hardly varies.
# It also sets the range of the residual stream, which needs every bit.
_FIRST_TOKEN_HEADROOM = 1.2
# Hidden scores saturate at the bottom of the range, which must lie this far below any real one.
_MASK_MARGIN = 16.0
# Logits are large, and this many tokens are enough to find their range.
_HEAD_TOKENS = 256


class Calibrator(SimulatedOps):
    def __init__(self, name: str, floats: Weights, recipe: Recipe) -> None:
        """Takes the matrices out of `floats` as it rounds them."""
        vectors = {key: tensor for key, tensor in floats.items() if tensor.dim() == 1}
        super().__init__(QuantizedPart(vectors))
        self.name = name
        self.floats = floats
        self.recipe = recipe

    def emit(self, site: str, value: Tensor) -> Tensor:
        if site in FIXED:
            return value
        peaks = integer_matmul.row_peaks(value)
        peak = float(peaks.max())
        if not peak < torch.inf:
            raise BrokenModelError(
                f"The model overflows in {self.name} ({site}). Check that it runs in transformers."
            )
        if site in (KEYS, VALUES) and self.recipe.cache_bits == 8:
            self.encodings[site] = Encoding.symmetric(peak, 8)
            return super().emit(site, value)
        limit = peak * _FIRST_TOKEN_HEADROOM
        if site not in (RESIDUAL, OUTPUT):
            limit = max(limit, float(peaks[:, :, 1:].max()) * _HEADROOM)
        self.encodings[site] = Encoding.symmetric(limit + _MASK_MARGIN * (site == SCORES))
        return value

    def embed(self, tokens: Tensor) -> Tensor:
        table = self.floats.pop(f"{EMBEDDING}.weight")
        top = 2 ** (self.recipe.embedding_bits - 1) - 1
        peaks = integer_matmul.row_peaks(table)
        # The graph looks the scales up as 16-bit integers, so round the rows against those.
        unit = max(float(peaks.max()), 1e-6) / top / 65534
        scales = (peaks / top / unit).ceil_().clamp_min_(1) * unit
        dtype = torch.int8 if top == 127 else torch.int16
        self.weights[f"{EMBEDDING}.codes"] = table.div_(scales[:, None]).round_().to(dtype)
        self.weights[f"{EMBEDDING}.scale"] = scales
        self.part.weight_bits[EMBEDDING] = self.recipe.embedding_bits
        self.encodings["row_scales"] = Encoding(unit, 0)
        hidden = super().embed(tokens)
        self.emit(OUTPUT, peaks[:, None])  # the range of every row, not only of the sample's
        return hidden

    def products(self, source: str, x: Tensor, names: Sequence[str]) -> list[Tensor]:
        inputs = x.flatten(0, 2)
        # A window's first token is unlike the others, and often far louder.
        others = x.new_ones(x.shape[:3])
        others[..., 0] = 0
        typical = others.view(1, -1) @ inputs / others.sum()
        feedback: dict[int | None, Feedback] = {}
        for name in names:
            form = self.recipe.format_of(Architecture.tensor_name(self.name, name))
            form = form.for_width(inputs.shape[1])
            if self.recipe.rounding == "gptq" and form.block not in feedback:
                feedback[form.block] = plan_feedback(inputs, form.block)
            weight = self.floats.pop(f"{name}.weight")
            bias = self.weights.get(f"{name}.bias", weight.new_zeros(len(weight)))
            # A bias is stored in 32 bits, in units of the input's scale times the row's.
            least_scale = bias.abs() / (self.encodings[source].scale * 2**29)
            rounded = round_matrix(weight, form, feedback.get(form.block), least_scale)
            self._store(name, form, rounded)
            if "correct_bias" in self.recipe.transforms:
                bias = bias + _mean_error(weight, rounded, typical)
            # Half a unit makes up for the sums being rounded down.
            unit = rounded.scale * (self.encodings[source].scale * SUM_UNIT)
            self.weights[f"{name}.bias"] = (bias / unit + 0.5).round_() * unit
        if self.name == HEAD:
            x = inputs[None, None, :: len(inputs) // _HEAD_TOKENS | 1]
        return self._estimate(source, x, names)

    def _estimate(self, source: str, x: Tensor, names: Sequence[str]) -> list[Tensor]:
        """Ranges, means and correlations do not need the simulator's exact products."""
        weights = self.weights
        sums = integer_matmul.estimate(x.flatten(0, 2), [weights[f"{n}.codes"] for n in names])
        # These sums are not rounded down, so they do without the half unit in the bias.
        half_unit = self.encodings[source].scale * SUM_UNIT / 2
        for name, y in zip(names, sums):
            scale = weights[f"{name}.scale"]
            torch.addcmul(weights[f"{name}.bias"] - half_unit * scale, y, scale, out=y)
        return [y.view(*x.shape[:-1], -1) for y in sums]

    def _store(self, name: str, form: WeightFormat, rounded: Rounded) -> None:
        self.part.weight_bits[name] = form.bits
        for kind, tensor in rounded._asdict().items():
            if tensor is not None:
                self.weights[f"{name}.{kind}"] = tensor

    def activate(self, site: str, x: Tensor, function: str) -> Tensor:
        return FloatOps.activate(self, site, x, function)


def _mean_error(weight: Tensor, rounded: Rounded, typical: Tensor) -> Tensor:
    """What the rounded matrix lacks of the exact one's output for the mean input [1, columns]."""
    step = Encoding.symmetric(float(typical.abs().max())).scale
    steps = (typical / step).round_()
    [sums] = integer_matmul.multiply(steps, [rounded.codes])
    return (linear(steps, weight) - (sums + 0.5) * SUM_UNIT * rounded.scale)[0] * step
