"""Changes to the float weights that keep the model's output and make it easier to round.

All work in place on one part's weights, and none adds an operation to the graph.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from phi_qnn.configs.recipe import Recipe
from phi_qnn.quantize.rotation import Rotation
from phi_qnn.static_model.architecture import EMBEDDING, HEAD, Architecture
from phi_qnn.static_model.checkpoint import Weights
from phi_qnn.static_model.decoder import KEYS, Attention, block
from phi_qnn.static_model.float_ops import FloatOps

_READERS = ("q", "k", "v", "gate", "up", HEAD)
_WRITERS = ("o", "down")
# A channel whose peak is this many times the median's is shrunk further.
_LOUD = 8


class ResidualBasis:
    """The quantized model's view of the residual stream.

    LayerNorm ignores the stream's mean, so that is removed and RMSNorm serves every model.
    RMSNorm in turn commutes with a rotation.
    """

    def __init__(self, architecture: Architecture, recipe: Recipe) -> None:
        self.centered = architecture.layer_norm
        rotated = "rotate_residual" in recipe.transforms
        self.rotation = Rotation(architecture.hidden_size) if rotated else None

    def apply(self, hidden: Tensor) -> Tensor:
        return self._write_(hidden.clone(memory_format=torch.contiguous_format), -1)

    def change_(self, weights: Weights) -> None:
        _fold_norms(weights)
        for name, tensor in weights.items():
            module, kind = name.split(".")
            if module == EMBEDDING or module in _WRITERS:
                self._write_(tensor, -1 if module == EMBEDDING else 0)
            elif module in _READERS and kind == "weight":
                self._write_(tensor, -1)

    def _write_(self, x: Tensor, axis: int) -> Tensor:
        if self.centered:
            x -= x.mean(axis, keepdim=True)
        return self.rotation.rotate_(x, axis) if self.rotation else x


class _Probe(FloatOps):
    """Keeps the float values that the rescaling transforms look at."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.seen: dict[str, Tensor] = {}

    def emit(self, site: str, value: Tensor) -> Tensor:
        if site in (KEYS, "wide"):
            self.seen[site] = value
        return value


def transform_block_(
    weights: Weights,
    architecture: Architecture,
    recipe: Recipe,
    sample: Tensor,
    attention: Attention[Tensor],
) -> Tensor:
    """Fits the rescalings to a sample of the block's input, and returns the output for it."""
    probe = _Probe(weights)
    output, _ = block(probe, architecture, sample, attention, None)
    seen = probe.seen
    steps: dict[str, Callable[[], None]] = {
        "rotate_values": lambda: _rotate_values(weights, architecture),
        "rescale_mlp": lambda: _rescale_mlp(weights, architecture, seen["wide"]),
        "smooth_keys": lambda: _smooth_keys(weights, architecture, seen[KEYS]),
    }
    for name, step in steps.items():
        if name in recipe.transforms:
            step()
    return output


def _fold_norms(weights: Weights) -> None:
    """Move each stream norm's gain and bias into the matrices that read it."""
    mlp_norm = "mlp_norm" if "mlp_norm.weight" in weights else "attention_norm"
    norms = dict.fromkeys("qkv", "attention_norm")
    norms |= {"gate": mlp_norm, "up": mlp_norm, HEAD: "final_norm"}
    for reader, norm in norms.items():
        if (matrix := weights.get(f"{reader}.weight")) is not None:
            if (shift := weights.get(f"{norm}.bias")) is not None:
                weights[f"{reader}.bias"] = matrix @ shift + weights.get(f"{reader}.bias", 0)
            matrix *= weights[f"{norm}.weight"]
    for norm in set(norms.values()):
        weights.pop(f"{norm}.weight", None)
        weights.pop(f"{norm}.bias", None)


def _rotate_values(weights: Weights, architecture: Architecture) -> None:
    size = architecture.head_size
    rotation = Rotation(size)
    for tensor in _tensors_of(weights, "v"):
        rotation.rotate_(tensor.unflatten(0, (-1, size)), 1)
    rotation.rotate_(weights["o.weight"].unflatten(1, (-1, size)))


def _rescale_mlp(weights: Weights, architecture: Architecture, wide: Tensor) -> None:
    """Shrink the loudest channels before the down projection, and grow its columns to match."""
    if not architecture.gated_mlp:  # a scale does not pass through GELU
        return
    wide = wide.flatten(0, 2)
    # torch's norm along this axis is several times as slow.
    norms = sum(rows.square().sum(0) for rows in weights["down.weight"].split(64)) ** 0.5
    # The exponents are measured: fuller equalizing costs the weights more than it saves.
    level = _relative(wide.abs().mean(0)) ** 0.125 / _relative(norms)
    excess = _relative(wide.abs().amax(0) / level) / _LOUD
    factors = level * excess.clamp_min(1) ** 0.25
    _scale_rows(weights, "up", 1 / factors)
    weights["down.weight"] *= factors


def _smooth_keys(weights: Weights, architecture: Architecture, keys: Tensor) -> None:
    """Even out the keys' channels, since a layer's whole cache has one scale."""
    if architecture.qk_norm:  # the norm would undo it
        return
    size = architecture.rope.size
    # Shifting every key by one vector moves a row of scores as a whole, which softmax ignores.
    shift = keys.mean((0, 2))
    shift[:, :size] = 0
    if size < architecture.head_size:
        weights["k.bias"] = weights.get("k.bias", 0) - shift.flatten()
    keys = keys - shift[:, None]
    peaks = keys.abs().amax((0, 2))
    # RoPE turns two channels into each other, so they share a factor.
    radii = torch.hypot(keys[..., : size // 2], keys[..., size // 2 : size]).amax((0, 2))
    peaks[:, :size] = radii.repeat(1, 2)
    factors = _relative(peaks)
    _scale_rows(weights, "k", 1 / factors.flatten())
    sharing = architecture.heads // architecture.kv_heads
    _scale_rows(weights, "q", factors.repeat_interleave(sharing, 0).flatten())


def _relative(sizes: Tensor) -> Tensor:
    """As multiples of the median, with a floor for channels that the sample left quiet."""
    return (sizes / sizes.median().clamp_min(1e-12)).clamp(0.25, 1e4)


def _tensors_of(weights: Weights, module: str) -> list[Tensor]:
    return [tensor for name, tensor in weights.items() if name.startswith(f"{module}.")]


def _scale_rows(weights: Weights, module: str, factors: Tensor) -> None:
    for tensor in _tensors_of(weights, module):
        tensor.view(len(factors), -1).mul_(factors[:, None])
