"""A QNN graph as plain data, with no tie to Qualcomm's libraries."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from phi_qnn.quantize.encoding import Encoding


class RowScales(NamedTuple):
    """The encoding of a signed weight matrix, or of its bias."""

    bits: int
    scale: np.ndarray
    multipliers: np.ndarray | None = None


@dataclass(eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    encoding: Encoding | RowScales | None
    """None for whole numbers and truth values."""
    dtype: str
    data: np.ndarray | None = None
    role: str = "NATIVE"


class Op(NamedTuple):
    kind: str
    inputs: list[Tensor]
    output: Tensor
    params: dict[str, Any]


@dataclass
class Graph:
    ops: list[Op] = field(default_factory=list)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)

    def input(self, slot: str, shape: tuple[int, ...], encoding: Encoding | None = None) -> Tensor:
        # ExecuTorch's backend orders inputs by the number in their names.
        name = f"input_{len(self.inputs)}_{slot}"
        self.inputs[slot] = Tensor(name, shape, encoding, _dtype(encoding), role="APP_WRITE")
        return self.inputs[slot]

    def output(self, slot: str, tensor: Tensor) -> None:
        tensor.name, tensor.role = f"output_{slot}", "APP_READ"
        self.outputs[slot] = tensor

    def add(
        self,
        kind: str,
        inputs: list[Tensor],
        shape: tuple[int, ...],
        encoding: Encoding | None = None,
        dtype: str | None = None,
        **params: Any,
    ) -> Tensor:
        """Without an encoding or a dtype, the result has those of the first input."""
        like = inputs[0]
        result = Tensor(f"t{len(self.ops)}", shape, like.encoding, dtype or like.dtype)
        if encoding:
            result.encoding, result.dtype = encoding, _dtype(encoding)
        self.ops.append(Op(kind, inputs, result, params))
        return result

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return self.add("Reshape", [x], shape)

    def gather(self, table: Tensor, rows: Tensor) -> Tensor:
        """Rows [1, tokens] of a table, as [1, 1, tokens, width]."""
        found = self.add("Gather", [table, rows], (*rows.shape, table.shape[1]), axis=np.int32(0))
        return self.reshape(found, 1, *found.shape)

    def slice(self, x: Tensor, axis: int, start: int, end: int) -> Tensor:
        ranges = [[start, end, 1] if i == axis else [0, n, 1] for i, n in enumerate(x.shape)]
        shape = tuple(last - first for first, last, _ in ranges)
        if shape == x.shape:
            return x
        return self.add("StridedSlice", [x], shape, ranges=np.array(ranges, np.int32))

    def concat(self, pieces: list[Tensor], axis: int) -> Tensor:
        if len(pieces) == 1:
            return pieces[0]
        shape = list(pieces[0].shape)
        shape[axis] = sum(piece.shape[axis] for piece in pieces)
        return self.add("Concat", pieces, tuple(shape), axis=np.uint32(axis))

    def elementwise(self, name: str, inputs: list[Tensor], *result: Any, **named: Any) -> Tensor:
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        return self.add(f"ElementWise{name}", inputs, shape, *result, **named)


def constant(name: str, data: np.ndarray, encoding: Encoding | RowScales | None = None) -> Tensor:
    data = np.ascontiguousarray(data)
    return Tensor(name, data.shape, encoding, data.dtype.name, data, "STATIC")


def encoded_constant(name: str, values: np.ndarray, encoding: Encoding) -> Tensor:
    codes = np.rint(values / encoding.scale).clip(*encoding.steps) + encoding.zero_point
    return constant(name, codes.astype(_dtype(encoding)), encoding)


def _dtype(encoding: Encoding | None) -> str:
    return f"uint{encoding.bits}" if encoding else "int32"
