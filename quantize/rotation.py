"""A cheap orthogonal map of any width, which spreads each channel evenly over all of them."""

import math

import torch
from torch import Tensor


class Rotation:
    """Fixed random signs, then the Kronecker product of two small flat matrices.

    That costs about 2 * sqrt(width) multiplications a value.
    """

    def __init__(self, width: int) -> None:
        divisors = [d for d in range(1, math.isqrt(width) + 1) if width % d == 0]
        outer = max(divisors[-3:], key=lambda d: (_has_hadamard(d) + _has_hadamard(width // d), d))
        self.outer, self.inner = _flat_matrix(outer), _flat_matrix(width // outer)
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
                grid = grid[..., 0] @ inner.T if after == 1 else (inner @ grid).flatten(2)
                tile.copy_((outer @ grid).view(tile.shape))
        return x


def _has_hadamard(size: int) -> bool:
    prime = all((size - 1) % d for d in range(2, math.isqrt(size) + 1))
    return size == 1 or (size % 4 == 0 and prime) or (size % 2 == 0 and _has_hadamard(size // 2))


def _flat_matrix(size: int) -> Tensor:
    """Hadamard's entries all have one size. Hartley's nearly do, and it exists at every size."""
    if _has_hadamard(size):
        return _hadamard(size) / math.sqrt(size)
    index = torch.arange(size, dtype=torch.float64)
    angles = 2 * math.pi / size * torch.outer(index, index)
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(size, size)
    if size == 1:
        return matrix
    if _has_hadamard(size // 2):
        return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), _hadamard(size // 2))
    # Paley's construction, from the squares modulo the prime size - 1.
    index = torch.arange(size - 1)
    is_square = torch.isin((index[:, None] - index) % (size - 1), index**2 % (size - 1))
    matrix[1:, 0] = -1
    matrix[1:, 1:] = is_square * 2.0 - 1
    return matrix
