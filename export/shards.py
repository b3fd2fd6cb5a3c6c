"""Dealing the model's parts out to shards that fit the NPU."""

import bisect
from dataclasses import dataclass

from phi_qnn.configs.recipe import Recipe
from phi_qnn.configs.shape import Shape
from phi_qnn.configs.socs import Soc
from phi_qnn.static_model.architecture import EMBEDDING, HEAD, Architecture

MAX_GRAPH_BYTES = 2**31
MAX_CONTEXT_BYTES = 4 * 10**9
# The stock runner keeps the caches, masks and logits in one buffer, whose size is an int32.
MAX_RUNNER_BUFFER_BYTES = 2**31
# Smaller shards compile side by side, each in little memory.
_PREFERRED_BYTES = 640 * 2**20
_PREFERRED_BLOCKS = 8
# Fitted to the compiler's output, from SmolLM2 at a context of 128 to Phi-4-mini at 4096.
_ROW_BYTES = 16
_GRAPH_BYTES = 32_000
_HEAD_GRAPH_BYTES = 5500
_SCORES_PER_GRAPH_BYTE = 11
_COMPILE_MEMORY_FACTOR = 8.2
_WORKER_BYTES = 150 * 2**20


def cache_bytes(architecture: Architecture, recipe: Recipe, tokens: int) -> int:
    entries = 2 * architecture.layers * architecture.kv_heads * architecture.head_size
    return entries * tokens * recipe.cache_bits // 8


@dataclass
class ShardPlanner:
    architecture: Architecture
    recipe: Recipe
    shape: Shape
    soc: Soc
    calibration_tokens: int = 0

    @property
    def weight_copies(self) -> int:
        return 1 if self.soc.shares_weights else len(self.shape.methods)

    def weight_bytes(self, part: str) -> int:
        matrices = self.architecture.matrices(part)
        if part == EMBEDDING:
            rows, columns = matrices[part]
            return rows * (columns * self.recipe.embedding_bits // 8 + 2)
        return sum(
            self.recipe.format_of(self.architecture.tensor_name(part, name)).bytes_for(*size)
            + size[0] * _ROW_BYTES
            for name, size in matrices.items()
        )

    def graph_bytes(self, parts: list[str]) -> int:
        return sum(self.weight_bytes(part) + self._code_bytes(part) for part in parts)

    def context_bytes(self, parts: list[str]) -> int:
        graphs = len(self.shape.methods)
        copies = self.weight_copies
        weights = sum(copies * self.weight_bytes(p) + graphs * self._code_bytes(p) for p in parts)
        return weights + graphs * _GRAPH_BYTES

    def compile_memory(self, parts: list[str]) -> int:
        """The compiler holds several copies of the weights, at a byte or more for each."""
        return _WORKER_BYTES + int(_COMPILE_MEMORY_FACTOR * self._values(parts))

    def quantize_memory(self) -> int:
        """The head in float beside its codes, or a block with its calibration activations."""
        block = self._values(self.architecture.blocks[:1])
        wide = self.architecture.intermediate_size
        activations = 24 * self.calibration_tokens * wide
        hessians = 16 * wide**2 if self.recipe.rounding == "gptq" else 0
        return max(7 * self._values([HEAD]), 7 * block + activations + hessians)

    def deal(self, count: int | None = None) -> list[list[str]]:
        """Runs of parts, the largest as small as it can be. Check them with `broken_limits`."""
        parts, layers = self.architecture.parts, self.architecture.layers
        sizes = [self.graph_bytes([part]) for part in parts]
        if count is None:
            needed = len(fill(sizes, max(_PREFERRED_BYTES, *sizes)))
            count = min(max(needed, -(-layers // _PREFERRED_BLOCKS)), layers)
        count = min(count, len(parts))
        limits = range(max(sizes), sum(sizes) + 1)
        limit = limits[bisect.bisect_left(limits, True, key=lambda n: len(fill(sizes, n)) <= count)]
        runs = fill(sizes, limit)
        while len(runs) < count:
            longest = max(runs, key=len)
            at, half = runs.index(longest), len(longest) // 2
            runs[at : at + 1] = [longest[:half], longest[half:]]
        return [[parts[index] for index in run] for run in runs]

    def broken_limits(self, shards: list[list[str]]) -> list[str]:
        broken = []
        if self.shape.max_seq_len > self.architecture.max_positions:
            broken.append(
                f"A context of {self.shape.max_seq_len} is longer than the model's own "
                f"{self.architecture.max_positions} positions. Lower --max-seq-len."
            )
        if (buffer := self._runner_buffer_bytes()) >= MAX_RUNNER_BUFFER_BYTES:
            broken.append(
                f"The cache, masks and logits take {buffer / 2**30:.2f} GiB, over the 2 GiB that "
                "the phone's runner can share with the NPU. Lower --max-seq-len, or use a recipe "
                "with an 8-bit cache, such as 16a8w_kv8."
            )
        if not self._fit(shards):
            counts = range(len(shards), self.architecture.layers + 1)
            enough = next((count for count in counts if self._fit(self.deal(count))), None)
            broken.append(
                f"With {len(shards)} shards the largest holds "
                f"{max(map(self.context_bytes, shards)) / 1e9:.2f} GB, over the NPU's limit of "
                "2 GiB a graph or 4 GB a context. "
                + (f"Use --num-sharding {enough} or more." if enough else "Use a smaller recipe.")
            )
        return broken

    def _runner_buffer_bytes(self) -> int:
        context, rows = self.shape.max_seq_len, self.shape.methods.values()
        cache = cache_bytes(self.architecture, self.recipe, context + max(rows))
        return cache + 2 * sum(rows) * (self.architecture.vocab_size + context)

    def _fit(self, shards: list[list[str]]) -> bool:
        return all(
            self.graph_bytes(parts) < MAX_GRAPH_BYTES
            and self.context_bytes(parts) < MAX_CONTEXT_BYTES
            for parts in shards
        )

    def _values(self, parts: list[str]) -> int:
        return sum(r * c for part in parts for r, c in self.architecture.matrices(part).values())

    def _code_bytes(self, part: str) -> int:
        """What a graph takes beside the weights, which is mostly attention's."""
        if part in (EMBEDDING, HEAD):
            return 0
        rows = self.shape.methods.values()
        scores = sum(rows) // len(rows) * self.shape.max_seq_len
        return self.architecture.heads * (_HEAD_GRAPH_BYTES + scores // _SCORES_PER_GRAPH_BYTE)


def fill(sizes: list[int], limit: int) -> list[list[int]]:
    """Indices in consecutive runs, each as long as `limit` allows."""
    runs: list[list[int]] = []
    room = 0
    for index, size in enumerate(sizes):
        if size > room:
            runs.append([])
            room = limit
        runs[-1].append(index)
        room -= size
    return runs
