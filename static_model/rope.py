"""The cos and sin tables, with transformers' float32 arithmetic."""

import torch
import torch.nn.functional as F

from phi_qnn.configs.shape import Shape
from phi_qnn.static_model.architecture import Architecture


def rope_tables(architecture: Architecture, shape: Shape) -> dict[str, torch.Tensor]:
    """A row for each position, as wide as a head.

    Where the context crosses LongRoPE's boundary, the long factors' rows follow the short ones'.
    """
    rope = architecture.rope
    factor_sets = [rope.short_factor]
    if architecture.rope_boundary(shape):
        factor_sets.append(rope.long_factor)
    periods = rope.theta ** (torch.arange(0, rope.size, 2).float() / rope.size)
    positions = torch.arange(shape.max_seq_len).float()[:, None]
    angles = torch.cat(
        [positions * (1.0 / (torch.tensor(factors or 1.0) * periods)) for factors in factor_sets]
    )
    cos, sin = angles.cos() * rope.attention_factor, angles.sin() * rope.attention_factor
    unrotated = (0, architecture.head_size - rope.size)
    return {
        "cos": F.pad(torch.cat([cos, cos], 1), unrotated, value=1.0),
        "sin": F.pad(torch.cat([-sin, sin], 1), unrotated),
    }


def table_offset(architecture: Architecture, shape: Shape, length: int) -> int:
    """The first table row for a sequence of this length: one set of factors serves all of it."""
    boundary = architecture.rope_boundary(shape)
    return shape.max_seq_len if boundary and length > boundary else 0
