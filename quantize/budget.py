"""Spending spare bytes on 8-bit weights where they lower the error most."""

import torch
from torch import Tensor

from phi_qnn.configs.recipe import WIDE, Recipe
from phi_qnn.progress import progress
from phi_qnn.quantize.pipeline import calibration_shape
from phi_qnn.quantize.rounding import round_matrix
from phi_qnn.quantize.transforms import ResidualBasis, transform_block_
from phi_qnn.static_model.architecture import EMBEDDING
from phi_qnn.static_model.checkpoint import Checkpoint
from phi_qnn.static_model.float_ops import FloatOps
from phi_qnn.static_model.windows import cut_windows, run_part, window_attention

_TOKENS, _WINDOW = 512, 64


def spend_budget(checkpoint: Checkpoint, recipe: Recipe, ids: list[int], spare: int) -> Recipe:
    """The recipe with overrides for the matrices that repay their extra bytes best."""
    if not spare:
        return recipe
    shapes = checkpoint.architecture.projections()
    errors = _rounding_errors(checkpoint, recipe, ids)
    costs = {
        name: WIDE.bytes_for(*shapes[name]) - recipe.format_of(name).bytes_for(*shapes[name])
        for name in errors
    }
    overrides = dict(recipe.overrides)
    for name in sorted(errors, key=lambda name: -errors[name] / costs[name]):
        if costs[name] <= spare:
            spare -= costs[name]
            overrides[name] = WIDE
    return recipe.model_copy(update={"overrides": overrides})


@torch.inference_mode()
def _rounding_errors(checkpoint: Checkpoint, recipe: Recipe, ids: list[int]) -> dict[str, float]:
    """What rounding each matrix alone does to its block's output, relative to that output."""
    architecture = checkpoint.architecture
    shape = calibration_shape(architecture)
    tokens = cut_windows(ids, min(_WINDOW, shape.max_seq_len))
    tokens = tokens[:: -(-tokens.numel() // _TOKENS)]  # from all of the calibration files
    attention = window_attention(architecture, shape, tokens.shape[1])
    basis = ResidualBasis(architecture, recipe)
    x = basis.apply(FloatOps(checkpoint.weights(EMBEDDING)).embed(tokens))
    errors = {}
    with progress("Ranking matrices", architecture.layers) as advance:
        for part in architecture.blocks:
            weights = checkpoint.weights(part)
            basis.change_(weights)
            exact = transform_block_(weights, architecture, recipe, x, attention)
            for name in architecture.matrices(part):
                tensor = architecture.tensor_name(part, name)
                if recipe.may_widen(tensor):
                    codes, scale, _ = round_matrix(weights[f"{name}.weight"], recipe.weights)
                    ops = FloatOps(weights | {f"{name}.weight": codes * scale[:, None]})
                    rounded = run_part(ops, architecture, part, x, attention)
                    errors[tensor] = _relative_error(exact, rounded)
            x = exact
            advance(1)
    return errors


def _relative_error(exact: Tensor, other: Tensor) -> float:
    return float(((other - exact).square().sum(-1) / exact.square().sum(-1).add(1e-12)).mean())
