"""Activations times 8-bit weights, without keeping the weights as floats."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from phi_qnn.quantize.encoding import SUM_UNIT
from phi_qnn.static_model.float_ops import linear

# Rows of bytes multiplied at a time, which keeps the integer sums small.
_TILE_ROWS = 512
# Weights turned into floats at a time, which keeps them in the processor's cache. From 2 MiB on,
# the command line's huge pages would map fresh memory for every tile.
_TILE_WEIGHTS = 2**19 - 1


def multiply(steps: Tensor, matrices: Sequence[Tensor]) -> list[Tensor]:
    """Whole numbers [tokens, columns] of 16 bits times each transposed matrix of codes.

    As on the NPU, a product loses its low byte: it is in whole SUM_UNITs, rounded down.
    """
    if not _has_integer_kernel(steps):
        units = steps / SUM_UNIT
        return [_float_sums(units, codes).floor_() for codes in matrices]
    results = [steps.new_empty(len(steps), len(codes)) for codes in matrices]
    for start in range(0, len(steps), _TILE_ROWS // 2):
        tile = slice(start, start + _TILE_ROWS // 2)
        rows = _split_bytes(steps[tile])
        tokens = len(rows) // 2
        for codes, result in zip(matrices, results):
            sums = torch._int_mm(rows, codes.T)
            low = sums[tokens:-1].add_(sums[-1], alpha=128)
            torch.add(low.bitwise_right_shift_(8), sums[:tokens], out=result[tile])
    return results


def estimate(tokens: Tensor, matrices: Sequence[Tensor]) -> list[Tensor]:
    """Many float tokens times each transposed matrix of codes, in half the time of `multiply`.

    Each token is rounded to 7 bits, on a scale of its own. That is an error of about 2%, and more
    for a token with a few loud channels.
    """
    kernels = [_seven_bit_kernel(codes) for codes in matrices]
    results = [tokens.new_empty(len(tokens), len(codes)) for codes in matrices]
    for start in range(0, len(tokens), _TILE_ROWS):
        tile = slice(start, start + _TILE_ROWS)
        step = row_peaks(tokens[tile])[:, None].clamp_min_(1e-30) / 63
        rows = (tokens[tile] / step).round_().to(torch.int8)
        for kernel, result in zip(kernels, results):
            result[tile].copy_(kernel(rows)).mul_(step)
    return results


def row_peaks(x: Tensor) -> Tensor:
    """`x.abs().amax(-1)` without the copy."""
    return torch.maximum(x.amax(-1), -x.amin(-1))


def _has_integer_kernel(x: Tensor) -> bool:
    """Without VNNI, torch's integer kernel is a plain loop, far slower than its float one."""
    return x.is_cpu and torch.cpu._is_vnni_supported()


def _seven_bit_kernel(codes: Tensor) -> Callable[[Tensor], Tensor]:
    """AVX2 adds pairs of products in 16 bits, which an eighth bit in the rows would overflow."""
    if _has_integer_kernel(codes):
        return lambda rows: torch._int_mm(rows, codes.T)
    if not (codes.is_cpu and torch.cpu._is_avx2_supported()):
        return lambda rows: _float_sums(rows.float(), codes)
    packed = torch.ops.onednn.qlinear_prepack(codes.contiguous(), None)  # it ignores strides
    weights = packed, torch.ones(1), torch.tensor([0]), None
    plain_floats: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
    return lambda rows: torch.ops.onednn.qlinear_pointwise(
        (rows + 64).view(torch.uint8), 1.0, 64, *weights, *plain_floats
    )


def _split_bytes(steps: Tensor) -> Tensor:
    """Rows of int8: high bytes, low bytes, ones.

    A number is 256 * high + low + 128, and the row of ones yields the last term's product.
    """
    pairs = steps.to(torch.int16)
    rows = steps.new_ones(2 * len(steps) + 1, steps.shape[1], dtype=torch.int8)
    rows[: len(steps)] = pairs >> 8
    rows[len(steps) : -1] = pairs ^ 128
    return rows


def _float_sums(x: Tensor, codes: Tensor) -> Tensor:
    """Exact up to 24 bits, which is far finer than the 16 that a result keeps."""
    # Each tile reads all of x again, so none is smaller than x.
    rows = max(_TILE_WEIGHTS // codes.shape[1], len(x))
    if len(codes) <= rows:
        return linear(x, codes.float())
    sums = x.new_empty(len(x), len(codes))
    for tile, out in zip(codes.split(rows), sums.split(rows, 1)):
        out.copy_(linear(x, tile.float()))
    return sums
