"""Rounding a matrix to the NPU's integer formats, to the nearest value or by GPTQ."""

from typing import NamedTuple

import torch
from torch import Tensor

from phi_qnn.configs.recipe import WeightFormat
from phi_qnn.static_model.float_ops import linear

_MAX_MULTIPLIER = 16
_DAMPING = 0.2  # high, since a calibration sample has about as many tokens as a matrix has columns
_LOUDEST_TOKEN = 3
_FACTOR_PANEL = 512
_PANEL = 256
_STRIP = 16


class Rounded(NamedTuple):
    codes: Tensor
    scale: Tensor
    multipliers: Tensor | None


class Feedback(NamedTuple):
    """GPTQ in its LDL form: how each column's rounding error shifts the columns after it."""

    order: Tensor
    carry: Tensor
    importance: Tensor
    power: Tensor
    """Each input column's mean square, in the matrix's own order."""


def plan_feedback(inputs: Tensor, block: int | None) -> Feedback:
    """From a projection's inputs [tokens, columns]."""
    loudness = inputs.square().mean(0)
    # A text's first token is often a thousand times as loud as the rest, and would drown them.
    sizes = inputs.norm(dim=1, keepdim=True).clamp_min(1e-12)
    inputs = inputs * (_LOUDEST_TOKEN * sizes.median() / sizes).clamp_max(1)
    # Loud columns go first, while the most columns remain to make up for them. Blocks stay whole.
    power = inputs.square().sum(0).view(-1, block or 1)
    blocks = power.sum(1).argsort(descending=True, stable=True)
    within = power[blocks].argsort(dim=1, descending=True, stable=True)
    order = (blocks[:, None] * power.shape[1] + within).flatten()
    columns = inputs.T.contiguous().index_select(0, order.flip(0))
    factor = _flipped_cholesky(columns, float(_DAMPING * power.mean() + 1e-12))
    pivots = factor.diagonal().clone()
    return Feedback(order, factor.div_(pivots), pivots.square(), loudness)


def _flipped_cholesky(columns: Tensor, damping: float) -> Tensor:
    """The factor of `columns @ columns.T + damping * I`, with both of its axes reversed.

    By panels, nearly all of the work is in `linear`, and the product is never held whole. That is
    three times as fast as torch's own factoring.
    """
    size = len(columns)
    panels: list[Tensor] = []
    for start in range(0, size, _FACTOR_PANEL):
        panel = linear(columns[start:], columns[start : start + _FACTOR_PANEL])
        width = panel.shape[1]
        panel.diagonal().add_(damping)
        for earlier in panels:
            below = earlier[-len(panel) :]
            panel -= linear(below, below[:width])
        corner = torch.linalg.cholesky(panel[:width])
        panel[width:] = torch.linalg.solve_triangular(
            corner.T, panel[width:], upper=True, left=False
        )
        panel[:width] = corner
        panels.append(panel)
    factor = columns.new_zeros(size, size)
    while panels:
        height, width = panels[-1].shape
        factor[:height, height - width : height] = panels.pop().flip(0, 1)
    return factor


def round_matrix(
    weight: Tensor,
    form: WeightFormat,
    feedback: Feedback | None = None,
    least_scale: Tensor | None = None,
) -> Rounded:
    """Rows are independent, so tiles of them bound the memory."""
    tile_values = 2**25 if feedback else 2**18
    rows, columns = weight.shape
    codes = weight.new_empty(rows, columns, dtype=torch.int8)
    scale = weight.new_zeros(rows) if least_scale is None else least_scale.clone()
    blocks = columns // form.block if form.block else 0
    multipliers = weight.new_empty(rows, blocks, dtype=torch.uint8)
    step = max(1, tile_values // columns)
    for tile in (slice(start, start + step) for start in range(0, rows, step)):
        scale[tile].clamp_min_(_row_scales(weight[tile], form, feedback))
        steps = weight[tile] / scale[tile, None]
        if feedback:
            _gptq(steps, form, feedback, codes[tile], multipliers[tile])
        elif form.block:
            grouped = steps.view(-1, form.block).T
            chosen = _choose_multipliers(grouped, steps.new_ones(form.block))
            codes[tile] = _snap_(grouped / chosen, 4).mul_(chosen).T.reshape(steps.shape)
            multipliers[tile] = chosen.view(-1, blocks)
        else:
            codes[tile] = _snap_(steps, form.bits)
    return Rounded(codes, scale, multipliers if form.block else None)


def _snap_(steps: Tensor, bits: int) -> Tensor:
    return steps.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _row_scales(weight: Tensor, form: WeightFormat, feedback: Feedback | None) -> Tensor:
    top = 2 ** (form.bits - 1)
    reach = torch.maximum(weight.amax(1) / (top - 1), weight.amin(1) / -top).clamp_min(1e-10)
    if form.block:
        return reach / _MAX_MULTIPLIER
    if form.bits == 8:
        return reach
    # Sixteen levels serve the bulk of a row better when its few largest values are clipped.
    candidates = torch.linspace(0.4, 1, 13, device=weight.device)[:, None] * reach
    power = feedback.power if feedback else weight.new_ones(weight.shape[1])
    errors = [
        (_snap_(weight / scale[:, None], 4).mul_(scale[:, None]).sub_(weight)).square_() @ power
        for scale in candidates
    ]
    return _best(candidates, errors)


def _choose_multipliers(steps: Tensor, importance: Tensor) -> Tensor:
    """For blocks given as columns of `steps`, the whole number that leaves the least error."""
    covering = torch.maximum(steps.amax(0) / 7, steps.amin(0) / -8).round_()
    shifts = torch.arange(-3, 3, device=steps.device)[:, None]
    candidates = (covering + shifts).clamp_(1, _MAX_MULTIPLIER)
    errors = [importance @ _snap_(steps / m, 4).mul_(m).sub_(steps).square_() for m in candidates]
    return _best(candidates, errors)


def _best(candidates: Tensor, errors: list[Tensor]) -> Tensor:
    return candidates.gather(0, torch.stack(errors, 1).argmin(1)[None])[0]


def _gptq(
    steps: Tensor, form: WeightFormat, feedback: Feedback, codes: Tensor, multipliers: Tensor
) -> None:
    order, carry, importance, _ = feedback
    # A column's row of `errors` holds its weights, and then what rounding left over.
    errors = steps.T.contiguous().index_select(0, order)
    rounded = torch.empty_like(errors)
    width = form.block or _STRIP
    multiplier = steps.new_ones(len(steps))
    for panel in range(0, len(order), _PANEL):
        span = slice(panel, panel + _PANEL)
        rounded[span] = errors[span]
        if panel:
            rounded[span] += linear(carry[:panel, span].T, errors[:panel].T)
        for start in range(panel, min(span.stop, len(order)), width):
            strip = slice(start, min(start + width, len(order)))
            rounded[strip].addmm_(carry[panel:start, strip].T, errors[panel:start])
            if form.block:
                multiplier = _choose_multipliers(rounded[strip], importance[strip])
                multipliers[:, order[start] // width] = multiplier
            for column in range(start, strip.stop):
                target = rounded[column].addmv_(errors[start:column].T, carry[start:column, column])
                errors[column] -= _snap_(target.div_(multiplier), form.bits).mul_(multiplier)
    codes.copy_(rounded.to(torch.int8)[order.argsort()].T)
