"""The decoder's operations on float tensors."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from phi_qnn.static_model.architecture import EMBEDDING
from phi_qnn.static_model.decoder import OUTPUT

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` through oneDNN, which is over twice as fast as torch's default on AMD."""
    if x.is_cpu and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class FloatOps:
    """Masks are boolean here, true where a token may look."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        self.weights = weights

    def emit(self, site: str, value: Tensor) -> Tensor:
        """Every new tensor passes through here, for subclasses to watch or to round in place."""
        return value

    def embed(self, tokens: Tensor) -> Tensor:
        return self.emit(OUTPUT, self.weights[f"{EMBEDDING}.weight"][tokens][:, None])

    def look_up(self, table: str, rows: Tensor) -> Tensor:
        return self.emit(table, self.weights[table][rows][:, None])

    def hide_distant(self, mask: Tensor, positions: Tensor, window: int) -> Tensor:
        slots = torch.arange(mask.shape[-1] - positions.shape[-1], device=positions.device)
        places = torch.cat([slots.expand(len(positions), -1), positions], -1)
        return mask & (positions[:, None, :, None] - places[:, None, None, :] < window)

    def norm(self, site: str, x: Tensor, eps: float) -> Tensor:
        gain, bias = self.weights.get(f"{site}.weight"), self.weights.get(f"{site}.bias")
        if bias is None:
            return self.emit(site, F.rms_norm(x, x.shape[-1:], gain, eps))
        return self.emit(site, F.layer_norm(x, x.shape[-1:], gain, bias, eps))

    def project(
        self, source: str, x: Tensor, names: Sequence[str], head_size: int = 0
    ) -> list[Tensor]:
        results = [self.emit(name, y) for name, y in zip(names, self.products(source, x, names))]
        if not head_size:
            return results
        return [y[:, 0].unflatten(-1, (-1, head_size)).transpose(1, 2) for y in results]

    def products(self, source: str, x: Tensor, names: Sequence[str]) -> list[Tensor]:
        weights = self.weights
        return [linear(x, weights[f"{n}.weight"], weights.get(f"{n}.bias")) for n in names]

    def add(self, site: str, a: Tensor, b: Tensor) -> Tensor:
        return self.emit(site, a + b)

    def multiply(self, site: str, a: Tensor, b: Tensor) -> Tensor:
        return self.emit(site, a * b)

    def activate(self, site: str, x: Tensor, function: str) -> Tensor:
        return self.emit(site, _ACTIVATIONS[function](x))

    def convert(self, site: str, x: Tensor) -> Tensor:
        return self.emit(site, x.clone())

    def match(self, site: str, a: Tensor, b: Tensor) -> Tensor:
        batch, heads, tokens, channels = a.shape
        grouped = a.reshape(batch, b.shape[1], -1, channels) @ b
        return self.emit(site, grouped.view(batch, heads, tokens, -1))

    def softmax(self, site: str, scores: Tensor, mask: Tensor) -> Tensor:
        return self.emit(site, torch.where(mask, scores, self.hidden_score()).softmax(-1))

    def hidden_score(self) -> float:
        return -torch.inf

    def pick_channels(self, x: Tensor, spans: Sequence[tuple[int, int]]) -> Tensor:
        return torch.cat([x[..., start:end] for start, end in spans], -1)

    def transpose(self, x: Tensor) -> Tensor:
        return x.mT

    def append(self, cache: Tensor, new: Tensor, axis: int) -> Tensor:
        return torch.cat([cache, new], axis)

    def merge_heads(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(2)[:, None]
