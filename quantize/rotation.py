"""A cheap orthogonal map of any width, which spreads each channel evenly over all of them."""

import math

import torch
from torch import Tensor


class Rotation:
    """Fixed random signs, then the Kronecker product of two Hartley matrices.

    Unlike Hadamard matrices, Hartley ones exist in every size; the product costs about
    2 * sqrt(width) multiplications a value.
    """

    def __init__(self, width: int) -> None:
        outer = max(d for d in range(1, math.isqrt(width) + 1) if width % d == 0)
        self.outer, self.inner = _hartley(outer), _hartley(width // outer)
        generator = torch.Generator().manual_seed(width)
        self.signs = torch.randint(2, (width,), generator=generator) * 2.0 - 1

    def rotate_(self, x: Tensor, axis: int = -1) -> Tensor:
        """Rotate a contiguous tensor along one axis, in place."""
        signs, outer, inner = (m.to(x.device) for m in (self.signs, self.outer, self.inner))
        after = math.prod(x.shape[axis:][1:])
        groups = x.view(-1, len(signs), after)
        # Tiles stay in the processor's cache, and need no second copy of a large matrix.
        for rows in groups.split(max(1, 2**18 // groups[0].numel())):
            for tile in rows.split(128, dim=2):
                grid = (tile * signs[:, None]).unflatten(1, (len(outer), len(inner)))
                grid = grid[..., 0] @ inner if after == 1 else (inner @ grid).flatten(2)
                tile.copy_((outer @ grid).view(tile.shape))
        return x


def _hartley(size: int) -> Tensor:
    index = torch.arange(size, dtype=torch.float64)
    angles = 2 * math.pi / size * torch.outer(index, index)
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()
