"""The decoder's arithmetic, written once over a small set of operations.

The float model, calibration, the simulator and the QNN graph are four implementations of `Ops`.
A value has the shape [batch, heads, tokens, channels], with one head outside attention. Each
operation that makes new numbers names its site, and a site has one encoding everywhere.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from phi_qnn.static_model.architecture import HEAD, Architecture

V = TypeVar("V")

RESIDUAL = "residual"
OUTPUT = "output"
KEYS = "keys"
VALUES = "values"
SCORES = "scores"


class Ops(Protocol[V]):
    """Operations over the weights of one part."""

    def embed(self, tokens: V) -> V: ...
    def look_up(self, table: str, rows: V) -> V: ...
    def hide_distant(self, mask: V, positions: V, window: int) -> V: ...
    def norm(self, site: str, x: V, eps: float) -> V:
        """LayerNorm where the part has a bias of this name, otherwise RMSNorm."""

    def project(self, source: str, x: V, names: Sequence[str], head_size: int = 0) -> list[V]:
        """Multiply `x`, made at site `source`, by each matrix, and cut the results into heads."""

    def add(self, site: str, a: V, b: V) -> V: ...
    def multiply(self, site: str, a: V, b: V) -> V: ...
    def activate(self, site: str, x: V, function: str) -> V: ...
    def convert(self, site: str, x: V) -> V: ...
    def match(self, site: str, a: V, b: V) -> V:
        """Matrix product by head; several heads of `a` may share one of `b`."""

    def softmax(self, site: str, scores: V, mask: V) -> V: ...
    def pick_channels(self, x: V, spans: Sequence[tuple[int, int]]) -> V: ...
    def transpose(self, x: V) -> V: ...
    def append(self, cache: V, new: V, axis: int) -> V: ...
    def merge_heads(self, x: V) -> V: ...


class Attention(NamedTuple, Generic[V]):
    """What every block needs to know of the tokens' places."""

    mask: V
    cos: V
    sin: V


class Cache(NamedTuple, Generic[V]):
    keys: V
    """Stored transposed: [batch, heads, channels, tokens]."""
    values: V

    def extended(self, ops: Ops[V], new: "Cache[V]") -> "Cache[V]":
        return Cache(ops.append(self.keys, new.keys, 3), ops.append(self.values, new.values, 2))


def locate(ops: Ops[V], mask: V, positions: V, table_rows: V, window: int | None) -> Attention[V]:
    if window:
        mask = ops.hide_distant(mask, positions, window)
    return Attention(mask, ops.look_up("cos", table_rows), ops.look_up("sin", table_rows))


def block(
    ops: Ops[V], architecture: Architecture, x: V, attention: Attention[V], cache: Cache[V] | None
) -> tuple[V, Cache[V]]:
    """One layer's output, and its new cache entries."""
    source = "attention_norm"
    normed = ops.norm(source, x, architecture.norm_eps)
    attended, new = _attend(ops, architecture, normed, attention, cache)
    x = ops.add(RESIDUAL, x, attended)
    if not architecture.parallel_block:
        source = "mlp_norm"
        normed = ops.norm(source, x, architecture.norm_eps)
    return ops.add(OUTPUT, x, _mlp(ops, architecture, source, normed)), new


def head(ops: Ops[V], architecture: Architecture, x: V) -> V:
    normed = ops.norm("final_norm", x, architecture.norm_eps)
    return ops.project("final_norm", normed, [HEAD])[0]


def _attend(
    ops: Ops[V], architecture: Architecture, x: V, attention: Attention[V], cache: Cache[V] | None
) -> tuple[V, Cache[V]]:
    """The scale of the scores is already in the weights: see `Checkpoint.weights`."""
    q, k, v = ops.project("attention_norm", x, ["q", "k", "v"], architecture.head_size)
    if architecture.qk_norm:
        q = ops.norm("q_norm", q, architecture.norm_eps)
        k = ops.norm("k_norm", k, architecture.norm_eps)
    q = _rotate(ops, architecture, "queries", q, attention)
    k = _rotate(ops, architecture, "rotated_keys", k, attention)
    new = Cache(ops.transpose(ops.convert(KEYS, k)), ops.convert(VALUES, v))
    keys, values = cache.extended(ops, new) if cache else new
    shares = ops.softmax("shares", ops.match(SCORES, q, keys), attention.mask)
    mixed = ops.merge_heads(ops.match("mixed", shares, values))
    return ops.project("mixed", mixed, ["o"])[0], new


def _rotate(ops: Ops[V], architecture: Architecture, site: str, x: V, attention: Attention[V]) -> V:
    """RoPE. The tables hold cos 1 and sin 0 for channels that do not rotate."""
    size = architecture.rope.size
    spans = [(size // 2, size), (0, size // 2)]
    if size < architecture.head_size:
        spans.append((size, architecture.head_size))
    straight = ops.multiply(f"{site}.cos", x, attention.cos)
    crossed = ops.multiply(f"{site}.sin", ops.pick_channels(x, spans), attention.sin)
    return ops.add(site, straight, crossed)


def _mlp(ops: Ops[V], architecture: Architecture, source: str, x: V) -> V:
    if architecture.gated_mlp:
        gate, up = ops.project(source, x, ["gate", "up"])
        wide = ops.multiply("wide", ops.activate("opened", gate, architecture.activation), up)
    else:
        wide = ops.activate("wide", ops.project(source, x, ["up"])[0], architecture.activation)
    return ops.project("wide", wide, ["down"])[0]
