"""Running one part of the decoder over a batch of whole windows, with no cache."""

import torch
from torch import Tensor

from phi_qnn.configs.shape import Shape
from phi_qnn.static_model import decoder
from phi_qnn.static_model.architecture import EMBEDDING, HEAD, Architecture
from phi_qnn.static_model.float_ops import FloatOps
from phi_qnn.static_model.rope import rope_tables, table_offset


def cut_windows(ids: list[int], length: int) -> Tensor:
    """Rows of `length` tokens, or a single shorter row."""
    length = min(length, len(ids))
    return torch.tensor(ids[: len(ids) // length * length]).view(-1, length)


def window_attention(
    architecture: Architecture, shape: Shape, length: int, starts: Tensor | None = None
) -> decoder.Attention[Tensor]:
    """Causal attention for windows of `length` tokens, at position 0 or at each of `starts`."""
    starts = torch.zeros(1, dtype=torch.long) if starts is None else starts
    positions = starts[:, None] + torch.arange(length)
    offsets = [[table_offset(architecture, shape, start + length)] for start in starts.tolist()]
    return decoder.locate(
        FloatOps(rope_tables(architecture, shape)),
        torch.ones(1, 1, length, length, dtype=torch.bool).tril(),
        positions,
        positions + torch.tensor(offsets),
        architecture.window(shape),
    )


def run_part(
    ops: FloatOps,
    architecture: Architecture,
    part: str,
    x: Tensor,
    attention: decoder.Attention[Tensor],
) -> Tensor:
    """Tokens [windows, length] to hidden states [windows, 1, length, width], on to logits."""
    if part == EMBEDDING:
        return ops.embed(x)
    if part == HEAD:
        return decoder.head(ops, architecture, x)
    return decoder.block(ops, architecture, x, attention, None)[0]
