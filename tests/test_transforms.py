"""Every change to the float weights leaves the model's output as transformers gives it."""

from typing import get_args

import pytest
import tiny
import torch

from phi_qnn.configs.recipe import Recipe, Transform
from phi_qnn.configs.shape import Shape
from phi_qnn.quantize.rotation import Rotation
from phi_qnn.quantize.transforms import ResidualBasis, transform_block_
from phi_qnn.static_model.checkpoint import Checkpoint
from phi_qnn.static_model.float_ops import FloatOps
from phi_qnn.static_model.windows import run_part, window_attention

# Bias correction answers rounding, so it has nothing to do in float.
TRANSFORMS = [name for name in get_args(Transform) if name != "correct_bias"]
ODD = {"hidden_size": 90, "intermediate_size": 77, "num_attention_heads": 3}
MODELS = {
    "RMSNorm": ("phi3", tiny.longrope(6) | {"partial_rotary_factor": 0.75}),
    "RMSNorm, odd widths": ("phi3", ODD | {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "RMSNorm, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "LayerNorm": ("phi", {}),
    "LayerNorm, odd widths": (
        "phi",
        ODD | {"num_key_value_heads": 3, "partial_rotary_factor": 0.4},
    ),
    "LayerNorm, also on queries and keys": ("phi", {"qk_layernorm": True}),
}
IDS = tiny.token_ids(24)


def transformed(folder, names):
    """The logits for IDS, and the last block's weights. The transforms are fitted to other text."""
    checkpoint = Checkpoint.open(folder)
    architecture = checkpoint.architecture
    recipe = Recipe(weights={"bits": 8}, transforms=names)
    basis = ResidualBasis(architecture, recipe)
    attention = window_attention(architecture, Shape(), len(IDS))
    x = torch.tensor([IDS, tiny.token_ids(len(IDS), seed=1)])
    for part in architecture.parts:
        weights = checkpoint.weights(part)
        basis.change_(weights)
        if part in architecture.blocks:
            transform_block_(weights, architecture, recipe, x[1:], attention)
            block = weights
        x = run_part(FloatOps(weights), architecture, part, x, attention)
    return x[0, 0], block


@pytest.mark.parametrize(("layout", "values"), MODELS.values(), ids=MODELS)
def test_each_transform_alone_and_all_together_keep_the_output(tmp_path, layout, values):
    expected = tiny.reference_logits(tiny.write_checkpoint(tmp_path, layout, **values), IDS)
    for names in ([], *([name] for name in TRANSFORMS), TRANSFORMS):
        assert tiny.distance(expected, transformed(tmp_path, names)[0]) < 1e-3, names


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_does_change_the_weights(checkpoint, name):
    plain, changed = (transformed(checkpoint, names)[1] for names in ([], [name]))
    assert max(tiny.distance(plain[key], changed[key]) for key in plain) > 0.01


@pytest.mark.parametrize("width", [2, 7, 80, 96, 97, 576, 2560, 3072, 5120])
def test_a_rotation_of_any_width_is_orthogonal_and_spreads_a_channel(width):
    channels = torch.eye(width)[:: max(1, width // 100)].contiguous()
    rotated = Rotation(width).rotate_(channels.clone())
    assert tiny.distance(channels @ channels.T, rotated @ rotated.T) < 1e-5
    assert rotated.abs().max() < 2.01 / width**0.5
