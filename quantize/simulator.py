"""The decoder's operations, rounded at the same sites and in the same way as on the NPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from phi_qnn.quantize import integer_matmul
from phi_qnn.quantize.encoding import SUM_UNIT, Encoding
from phi_qnn.quantize.part import QuantizedPart
from phi_qnn.static_model.architecture import EMBEDDING
from phi_qnn.static_model.decoder import OUTPUT, SCORES
from phi_qnn.static_model.float_ops import FloatOps


def to_steps_(value: Tensor, encoding: Encoding) -> Tensor:
    return value.mul_(1 / encoding.scale).round_().clamp_(*encoding.steps)


class SimulatedOps(FloatOps):
    def __init__(self, part: QuantizedPart) -> None:
        super().__init__(part.tensors)
        self.part = part
        self.encodings = part.encodings

    def emit(self, site: str, value: Tensor) -> Tensor:
        encoding = self.encodings[site]
        return to_steps_(value, encoding).mul_(encoding.scale)

    def embed(self, tokens: Tensor) -> Tensor:
        codes, scales = (self.weights[f"{EMBEDDING}.{kind}"][tokens] for kind in ("codes", "scale"))
        return self.emit(OUTPUT, (codes * scales[..., None])[:, None])

    def products(self, source: str, x: Tensor, names: Sequence[str]) -> list[Tensor]:
        encoding = self.encodings[source]
        steps = (x.reshape(-1, x.shape[-1]) / encoding.scale).round_()
        results = integer_matmul.multiply(steps, [self.weights[f"{n}.codes"] for n in names])
        for name, result in zip(names, results):
            result *= self.weights[f"{name}.scale"] * (encoding.scale * SUM_UNIT)
            if (bias := self.weights.get(f"{name}.bias")) is not None:
                result += bias
        return [result.view(*x.shape[:-1], -1) for result in results]

    def activate(self, site: str, x: Tensor, function: str) -> Tensor:
        if function == "silu":
            return self.emit(site, self.emit("sigmoid", torch.sigmoid(x)).mul_(x))
        # The NPU has one GELU, the exact one.
        return super().activate(site, x, function.removesuffix("_tanh"))

    def hidden_score(self) -> float:
        """Adding the mask saturates a hidden score at the bottom of its range."""
        return self.encodings[SCORES].lowest
