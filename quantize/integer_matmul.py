"""16-bit activations times 8-bit weights, without turning the weights into floats."""

import torch
from torch import Tensor

from phi_qnn.static_model.float_ops import linear

_TILE_ROWS = 2048


def split_bytes(steps: Tensor) -> Tensor:
    """Whole numbers [tokens, columns] of 16 bits, as rows of int8: high bytes, low bytes, ones.

    A number is 256 * high + low + 128, and the row of ones yields the last term's product.
    """
    pairs = steps.to(torch.int16)
    rows = steps.new_ones(2 * len(steps) + 1, steps.shape[1], dtype=torch.int8)
    rows[: len(steps)] = pairs >> 8
    rows[len(steps) : -1] = pairs ^ 128
    return rows


def multiply(split: Tensor, codes: Tensor, out: Tensor) -> None:
    """Write the product of `split_bytes`' numbers and the transposed codes to `out`.

    As on the NPU, the product loses its low byte: it is in whole SUM_UNITs, rounded down.
    """
    tokens = len(out)
    # Without VNNI, torch's integer kernel is a plain loop, far slower than its float one.
    if split.is_cpu and torch.cpu._is_vnni_supported():
        sums = torch._int_mm(split, codes.T)
    else:
        floats = split.float()
        tiles = [linear(floats, tile.float()).int() for tile in codes.split(_TILE_ROWS)]
        sums = torch.cat(tiles, 1)
    low = sums[tokens:-1].add_(sums[-1], alpha=128)
    torch.add(low.bitwise_right_shift_(8), sums[:tokens], out=out)
