"""Running one part of the decoder over a batch of whole windows."""

import torch
from torch import Tensor

from phi_qnn.configs.shape import Shape
from phi_qnn.static_model import decoder
from phi_qnn.static_model.architecture import EMBEDDING, HEAD, Architecture
from phi_qnn.static_model.float_ops import FloatOps
from phi_qnn.static_model.rope import rope_tables, table_offset

# Rows attended at a time, so that a long window's scores never exist all at once.
_CHUNK = 512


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
    outputs, cache = [], None
    for start in range(0, x.shape[2], _CHUNK):
        rows = slice(start, start + _CHUNK)
        mask, cos, sin = (table[:, :, rows] for table in attention)
        chunk = decoder.Attention(mask[..., : rows.stop], cos, sin)
        output, new = decoder.block(ops, architecture, x[:, :, rows], chunk, cache)
        outputs.append(output)
        cache = cache.extended(ops, new) if cache else new
    return torch.cat(outputs, 2)
