"""The fixed lengths that a model is compiled for, and the stock runner's limits on them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from phi_qnn.configs.files import Record
from phi_qnn.errors import explained

PREFILL_METHOD = "prefill_forward"
DECODE_METHOD = "kv_forward"
MAX_CONTEXT = 131072

any_case = BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text)


class Lookahead(Record):
    """The stock runner's three lookahead flags."""

    ngram: int = Field(default=4, ge=3, le=16)
    window: int = Field(default=5, ge=1, le=64)
    gcap: int = Field(default=5, ge=1, le=64)

    @property
    def rows(self) -> int:
        return (self.window + self.gcap) * (self.ngram - 1)


# Tokens a pass that bench/lookahead.py measures on SmolLM2, from the fewest rows to the most.
MEASURED_LOOKAHEAD = {
    Lookahead(ngram=3, window=2, gcap=2): 1.32,
    Lookahead(): 1.65,
    Lookahead(ngram=5, window=8, gcap=8): 1.89,
}


def lookahead_within(rows: float) -> Lookahead:
    """The largest measured settings that take at most `rows` rows, or else the smallest."""
    smallest, *others = MEASURED_LOOKAHEAD
    return [smallest, *(settings for settings in others if settings.rows <= rows)][-1]


class Shape(Record):
    model_mode: Annotated[Literal["hybrid", "kv", "lookahead"], any_case] = "hybrid"
    prefill_ar_len: int = Field(default=32, ge=1, le=2048)
    max_seq_len: int = Field(default=128, ge=2, le=MAX_CONTEXT)
    lookahead: Lookahead | None = None

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if (self.model_mode == "lookahead") != (self.lookahead is not None):
            raise ValueError("lookahead settings go with the lookahead mode, and only with it")
        if self.max_prompt_tokens < 1:
            rows = max(self.methods.values())
            raise ValueError(
                f"max_seq_len {self.max_seq_len} leaves no room for a prompt "
                f"beside {rows} tokens a call"
            )
        return self

    @property
    def prompt_rows(self) -> int:
        return 1 if self.model_mode == "kv" else self.prefill_ar_len

    @property
    def decode_rows(self) -> int:
        return self.lookahead.rows if self.lookahead else 1

    @property
    def methods(self) -> dict[str, int]:
        """Tokens a call, for each graph of the program."""
        prefill = {} if self.model_mode == "kv" else {PREFILL_METHOD: self.prefill_ar_len}
        return {DECODE_METHOD: self.decode_rows} | prefill

    @property
    def max_total_tokens(self) -> int:
        """Prompt and answer together. Lookahead needs cache slots for a whole accepted n-gram."""
        spare = self.decode_rows + self.lookahead.ngram if self.lookahead else 0
        return self.max_seq_len - spare

    @property
    def max_prompt_tokens(self) -> int:
        return min(self.max_seq_len - self.prompt_rows, self.max_total_tokens - 1)

    def changed(self, **settings: Any) -> "Shape":
        """This shape with every setting that is not None replaced."""
        values = self.model_dump() | {k: v for k, v in settings.items() if v is not None}
        if settings.get("lookahead") is None:
            wanted = str(values["model_mode"]).strip().lower() == "lookahead"
            # A pass's rows take as many slots from the context, so a short one gets few.
            fitting = lookahead_within(values["max_seq_len"] / 4) if wanted else None
            values["lookahead"] = (self.lookahead or fitting) if wanted else None
        remedy = "Correct --model-mode, --prefill-ar-len, --max-seq-len or --lookahead."
        with explained("Impossible shape", remedy, ValueError):
            return Shape(**values)
