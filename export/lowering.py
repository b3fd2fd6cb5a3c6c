"""One shard's graphs, made by running the decoder on QNN ops."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phi_qnn.configs.shape import Shape
from phi_qnn.export import slots
from phi_qnn.export.constants import Constants
from phi_qnn.export.graph import Graph
from phi_qnn.export.graph_ops import GraphOps, Heads
from phi_qnn.quantize.encoding import Encoding
from phi_qnn.quantize.part import QuantizedPart, part_file
from phi_qnn.static_model import decoder
from phi_qnn.static_model.architecture import EMBEDDING, HEAD, Architecture
from phi_qnn.static_model.decoder import KEYS, OUTPUT, SCORES, VALUES


@dataclass
class ShardSource:
    architecture: Architecture
    shape: Shape
    folder: Path
    parts: list[str]
    rope_tables: dict[str, np.ndarray]


def lower(source: ShardSource) -> dict[str, Graph]:
    """A graph for each method. They hold the same weight arrays."""
    constants = {
        name: Constants(name, QuantizedPart.read(source.folder / part_file(name), "np"))
        for name in source.parts
    }
    return {
        method: _ShardGraph(source, constants, rows).build()
        for method, rows in source.shape.methods.items()
    }


class _ShardGraph:
    def __init__(self, source: ShardSource, constants: dict[str, Constants], rows: int) -> None:
        self.source = source
        self.architecture = source.architecture
        self.rows = rows
        self.graph = Graph()
        self.ops = {name: GraphOps(self.graph, weights) for name, weights in constants.items()}

    def build(self) -> Graph:
        x = self._first_hidden()
        blocks = [name for name in self.ops if name not in (EMBEDDING, HEAD)]
        if blocks:
            attention = self._attention(blocks)
        for name in blocks:
            x, new = decoder.block(
                self.ops[name], self.architecture, x, attention, self._cache(name)
            )
            for kind, heads in zip((KEYS, VALUES), new):
                self.graph.output(slots.cache_slot(kind, name, True), self.graph.concat(heads, 1))
        if HEAD in self.ops:
            [logits] = decoder.head(self.ops[HEAD], self.architecture, x)
            self.graph.output(slots.LOGITS, self.graph.reshape(logits, *logits.shape[1:]))
        else:
            self.graph.output(slots.hidden_slot(self.source.parts[-1]), x[0])
        return self.graph

    def _first_hidden(self) -> Heads:
        if EMBEDDING in self.ops:
            return self.ops[EMBEDDING].embed([self.graph.input(slots.TOKENS, (1, self.rows))])
        before = slots.part_before(self.architecture, self.source.parts)
        encodings = QuantizedPart.read(self.source.folder / part_file(before), None).encodings
        shape = (1, 1, self.rows, self.architecture.hidden_size)
        return [self.graph.input(slots.hidden_slot(before), shape, encodings[OUTPUT])]

    def _attention(self, blocks: list[str]) -> decoder.Attention[Heads]:
        graph, shape = self.graph, self.source.shape
        # The hidden value spans the widest range of scores, so it pushes any score to the bottom.
        step = max(self.ops[name].encodings[SCORES].scale for name in blocks)
        mask_shape = (1, 1, self.rows, shape.max_seq_len)
        mask = graph.input(slots.MASK, mask_shape, Encoding(step, slots.MASK_VISIBLE))
        table_rows = positions = graph.input(slots.POSITIONS, (1, self.rows))
        if self.architecture.rope_boundary(shape):
            offset = graph.input(slots.TABLE_OFFSET, (1, 1))
            table_rows = graph.elementwise("Add", [positions, offset])
        ops = GraphOps(graph, Constants("rope", QuantizedPart(self.source.rope_tables)))
        window = self.architecture.window(shape)
        return decoder.locate(ops, [mask], [positions], [table_rows], window)

    def _cache(self, name: str) -> decoder.Cache[Heads]:
        heads, size = self.architecture.kv_heads, self.architecture.head_size
        past = self.source.shape.max_seq_len - self.rows

        def by_head(kind: str, *shape: int) -> Heads:
            encoding = self.ops[name].encodings[kind]
            whole = self.graph.input(slots.cache_slot(kind, name), (1, heads, *shape), encoding)
            return [self.graph.slice(whole, 1, head, head + 1) for head in range(heads)]

        return decoder.Cache(by_head(KEYS, size, past), by_head(VALUES, past, size))
