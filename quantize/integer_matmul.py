"""Activations times 8-bit weights, without turning the weights into floats."""

from collections.abc import Sequence

import torch
from torch import Tensor

from phi_qnn.static_model.float_ops import linear

# Tokens multiplied at a time, which keeps the integer sums small.
TILE_TOKENS = 256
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
    sums = _sums(split, codes)
    low = sums[tokens:-1].add_(sums[-1], alpha=128)
    torch.add(low.bitwise_right_shift_(8), sums[:tokens], out=out)


def estimate(tokens: Tensor, matrices: Sequence[Tensor]) -> list[Tensor]:
    """Float tokens times each transposed matrix of codes, in half the time of `multiply`.

    Each token is rounded to 8 bits, on a scale of its own. That is an error of about 1%, and more
    for a token with a few loud channels.
    """
    results = [tokens.new_empty(len(tokens), len(codes)) for codes in matrices]
    for start in range(0, len(tokens), 2 * TILE_TOKENS):
        tile = slice(start, start + 2 * TILE_TOKENS)
        step = row_peaks(tokens[tile])[:, None].clamp_min_(1e-30) / 127
        rows = (tokens[tile] / step).round_().to(torch.int8)
        for codes, result in zip(matrices, results):
            result[tile].copy_(_sums(rows, codes)).mul_(step)
    return results


def row_peaks(x: Tensor) -> Tensor:
    """`x.abs().amax(-1)` without the copy."""
    return torch.maximum(x.amax(-1), -x.amin(-1))


def _sums(rows: Tensor, codes: Tensor) -> Tensor:
    # Without VNNI, torch's integer kernel is a plain loop, far slower than its float one.
    if rows.is_cpu and torch.cpu._is_vnni_supported():
        return torch._int_mm(rows, codes.T)
    floats = rows.float()
    return torch.cat([linear(floats, tile.float()).int() for tile in codes.split(_TILE_ROWS)], 1)
