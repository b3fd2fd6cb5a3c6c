"""The values that fix a decoder's arithmetic. The limits lie well above any real Phi's."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from phi_qnn.configs.files import Record
from phi_qnn.configs.shape import Shape
from phi_qnn.errors import PhiQnnError

EMBEDDING = "embedding"
HEAD = "head"

MAX_VOCAB_SIZE = 2**20
MAX_HIDDEN_SIZE = 2**15
MAX_INTERMEDIATE_SIZE = 2**16
MAX_LAYERS = 256
MAX_HEADS = 256
MAX_HEAD_SIZE = 1024

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Positive = Annotated[float, Field(gt=0)]


class Rope(Record):
    theta: Positive
    size: int = Field(ge=2, multiple_of=2)
    """How many of a head's channels rotate."""
    short_factor: tuple[Positive, ...] | None = None
    long_factor: tuple[Positive, ...] | None = None
    original_length: int | None = Field(default=None, ge=2)
    attention_factor: float = Field(default=1.0, gt=0, lt=2)

    @model_validator(mode="after")
    def _one_factor_a_pair(self) -> Self:
        for name in ("short_factor", "long_factor"):
            factors = getattr(self, name)
            if factors is not None and len(factors) != self.size // 2:
                raise ValueError(f"{name} has {len(factors)} values, not {self.size // 2}")
        return self


class Architecture(Record):
    vocab_size: int = Field(ge=1, le=MAX_VOCAB_SIZE)
    hidden_size: int = Field(ge=1, le=MAX_HIDDEN_SIZE)
    intermediate_size: int = Field(ge=1, le=MAX_INTERMEDIATE_SIZE)
    layers: int = Field(ge=1, le=MAX_LAYERS)
    heads: int = Field(ge=1, le=MAX_HEADS)
    kv_heads: int = Field(ge=1, le=MAX_HEADS)
    head_size: int = Field(ge=2, le=MAX_HEAD_SIZE)
    max_positions: int = Field(ge=2)
    rope: Rope
    norm_eps: float = Field(ge=0)
    activation: Activation
    gated_mlp: bool
    parallel_block: bool
    layer_norm: bool
    qk_norm: bool
    attention_bias: bool
    mlp_bias: bool
    head_bias: bool
    tied_head: bool
    sliding_window: int | None = Field(ge=1)

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.rope.size > self.head_size:
            raise ValueError("partial_rotary_factor is above 1")
        return self

    @property
    def blocks(self) -> list[str]:
        return [f"layers.{index}" for index in range(self.layers)]

    @property
    def parts(self) -> list[str]:
        """The units in which the model is read, quantized, stored and dealt out to shards."""
        return [EMBEDDING, *self.blocks, HEAD]

    def matrices(self, part: str) -> dict[str, tuple[int, int]]:
        """Rows and columns of each weight matrix of a part."""
        hidden, wide = self.hidden_size, self.intermediate_size
        if part in (EMBEDDING, HEAD):
            return {part: (self.vocab_size, hidden)}
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "q": (queries, hidden),
            "k": (keys, hidden),
            "v": (keys, hidden),
            "o": (hidden, queries),
            **({"gate": (wide, hidden)} if self.gated_mlp else {}),
            "up": (wide, hidden),
            "down": (hidden, wide),
        }

    @staticmethod
    def tensor_name(part: str, matrix: str) -> str:
        """As recipes spell it."""
        return matrix if matrix == part else f"{part}.{matrix}"

    def projections(self) -> dict[str, tuple[int, int]]:
        """Every matrix that is multiplied, by its tensor name."""
        return {
            self.tensor_name(part, matrix): size
            for part in self.parts[1:]
            for matrix, size in self.matrices(part).items()
        }

    def rope_boundary(self, shape: Shape) -> int | None:
        """The length past which LongRoPE's long factors apply, if the context goes that far."""
        length = self.rope.original_length
        return length if length and length < shape.max_seq_len else None

    def window(self, shape: Shape) -> int | None:
        """The sliding window, if it can hide anything within the context."""
        window = self.sliding_window
        return window if window and window < shape.max_seq_len else None

    def check_token_ids(self, ids: Sequence[int]) -> None:
        for token in ids:
            if not isinstance(token, int) or not 0 <= token < self.vocab_size:
                raise PhiQnnError(
                    f"Token id {token} is not in the model's vocabulary of {self.vocab_size}. "
                    "Use the tokenizer that belongs to this model."
                )
