"""The decoder's operations as QNN ops. A value is a list with one tensor for each head."""

from collections.abc import Sequence

import numpy as np

from phi_qnn.export.constants import Constants
from phi_qnn.export.graph import Graph, Tensor, constant, encoded_constant
from phi_qnn.quantize.encoding import Encoding
from phi_qnn.static_model.decoder import OUTPUT, SCORES

Heads = list[Tensor]

# A taller matrix, in practice the head, becomes several convolutions.
_MAX_FILTER_ROWS = 2**15
_POINTWISE = {
    "stride": np.array([1, 1], np.uint32),
    "pad_amount": np.zeros((2, 2), np.uint32),
    "dilation": np.array([1, 1], np.uint32),
    "group": np.uint32(1),
}
_ACTIVATIONS = {"gelu": "Gelu", "gelu_tanh": "Gelu", "relu": "Relu"}


class GraphOps:
    def __init__(self, graph: Graph, constants: Constants) -> None:
        self.graph = graph
        self.constants = constants
        self.encodings = constants.part.encodings

    def embed(self, tokens: Heads) -> Heads:
        rows, scales = (self.graph.gather(table, tokens[0]) for table in self.constants.embedding())
        return self.multiply(OUTPUT, [self._convert(rows, Encoding(2**-15, 2**15))], [scales])

    def look_up(self, table: str, rows: Heads) -> Heads:
        values = self.constants.part.tensors[table]
        return [self.graph.gather(encoded_constant(table, values, self.encodings[table]), rows[0])]

    def hide_distant(self, mask: Heads, positions: Heads, window: int) -> Heads:
        graph, (*_, tokens, columns) = self.graph, mask[0].shape
        slots = constant(f"slots{tokens}", np.arange(columns - tokens, dtype=np.int32)[None])
        places = graph.reshape(graph.concat([slots, positions[0]], 1), 1, 1, 1, columns)
        rows = graph.reshape(positions[0], 1, 1, tokens, 1)
        reach = constant("window", np.array([window], np.int32))
        too_old = graph.elementwise("Subtract", [rows, reach])
        near = graph.elementwise("Greater", [places, too_old], dtype="bool")
        hidden = constant("hidden", np.zeros(1, np.uint16), mask[0].encoding)
        return [graph.elementwise("Select", [near, mask[0], hidden], mask[0].encoding)]

    def norm(self, site: str, x: Heads, eps: float) -> Heads:
        kind = "LayerNorm" if f"{site}.bias" in self.constants.part.tensors else "RmsNorm"
        vectors = self.constants.norm(site, x[0].shape[-1])
        params = {"epsilon": np.float32(eps), "axes": np.array([3], np.uint32)}
        encoding = self.encodings[site]
        return [self.graph.add(kind, [h, *vectors], h.shape, encoding, None, **params) for h in x]

    def project(
        self, source: str, x: Heads, names: Sequence[str], head_size: int = 0
    ) -> list[Heads]:
        rows, scale = head_size or _MAX_FILTER_ROWS, self.encodings[source].scale
        results = [
            [
                self._convolve(x[0], tensors, self.encodings[name])
                for tensors in self.constants.filters(name, rows, scale)
            ]
            for name in names
        ]
        return results if head_size else [self.merge_heads(pieces) for pieces in results]

    def add(self, site: str, a: Heads, b: Heads) -> Heads:
        return [self.graph.elementwise("Add", pair, self.encodings[site]) for pair in _pairs(a, b)]

    def multiply(self, site: str, a: Heads, b: Heads) -> Heads:
        encoding = self.encodings[site]
        return [self.graph.elementwise("Multiply", pair, encoding) for pair in _pairs(a, b)]

    def activate(self, site: str, x: Heads, function: str) -> Heads:
        if function == "silu":
            return self.multiply(site, x, self._map("Sigmoid", "sigmoid", x))
        return self._map(_ACTIVATIONS[function], site, x)

    def convert(self, site: str, x: Heads) -> Heads:
        return [self._convert(head, self.encodings[site]) for head in x]

    def match(self, site: str, a: Heads, b: Heads) -> Heads:
        return [
            self.graph.add("MatMul", [x, y], (*x.shape[:3], y.shape[3]), self.encodings[site])
            for x, y in _pairs(a, b)
        ]

    def softmax(self, site: str, scores: Heads, mask: Heads) -> Heads:
        return self._map("Softmax", site, self.add(SCORES, scores, mask), axis=np.uint32(3))

    def pick_channels(self, x: Heads, spans: Sequence[tuple[int, int]]) -> Heads:
        return [self.graph.concat([self.graph.slice(h, 3, *span) for span in spans], 3) for h in x]

    def transpose(self, x: Heads) -> Heads:
        order = np.array([0, 1, 3, 2], np.uint32)
        shape = tuple(x[0].shape[axis] for axis in order)
        return [self.graph.add("Transpose", [head], shape, perm=order) for head in x]

    def append(self, cache: Heads, new: Heads, axis: int) -> Heads:
        return [self.graph.concat(pair, axis) for pair in _pairs(cache, new)]

    def merge_heads(self, x: Heads) -> Heads:
        return [self.graph.concat(x, 3)]

    def _convolve(self, x: Tensor, tensors: list[Tensor], encoding: Encoding) -> Tensor:
        shape = (*x.shape[:3], tensors[0].shape[3])
        return self.graph.add("Conv2d", [x, *tensors], shape, encoding, None, **_POINTWISE)

    def _convert(self, x: Tensor, encoding: Encoding) -> Tensor:
        return x if x.encoding == encoding else self.graph.add("Convert", [x], x.shape, encoding)

    def _map(self, kind: str, site: str, x: Heads, **params: np.generic) -> Heads:
        return [self.graph.add(kind, [h], h.shape, self.encodings[site], None, **params) for h in x]


def _pairs(a: Heads, b: Heads) -> list[list[Tensor]]:
    """Each head of `a` with the head of `b` that its group shares."""
    return [[head, b[index * len(b) // len(a)]] for index, head in enumerate(a)]
