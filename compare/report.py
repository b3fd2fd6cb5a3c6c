"""What a comparison finds. These records are also the layout of `compare --json`."""

from typing import Annotated

from pydantic import BaseModel, Field

from phi_qnn.configs.files import Record

ORIGINAL = "transformers"
STATIC_FLOAT = "static float"
SIMULATOR = "simulator"


class Score(BaseModel):
    """One model's next-token distributions against a reference's."""

    kl: float
    kl_p99: float
    sqnr_db: float
    top1: float
    perplexity: float


class Rung(Score):
    name: str
    reference: str


class Layer(BaseModel):
    """One part of the model in the simulator."""

    name: str
    sqnr_db: float
    """Of its output, with the error of all parts before it."""
    own_sqnr_db: float
    """Of its output when it is given the original's input."""
    saturation: float
    """The share of values that were clipped, at the site where that is largest."""
    saturated_site: str | None


class Parting(BaseModel):
    """The back end's greedy continuation, and where the original would have left it."""

    prompt: str
    token_ids: list[int]
    first_difference: int | None
    """An index into `token_ids`, or None if the original picks every one of them too."""
    shared_text: str
    later_text: str
    original_token: str | None

    @property
    def summary(self) -> str:
        if self.first_difference is None:
            return f"Greedy outputs agree on all {len(self.token_ids)} tokens."
        return f"Greedy outputs part at token {self.first_difference + 1} of {len(self.token_ids)}."


class WorstToken(BaseModel):
    kl: float
    context: str
    original_token: str
    token: str


class Report(Score):
    """The figures at the top level are those of the back end `on`, against transformers."""

    float_perplexity: float
    on: str
    model: str
    recipe: str
    text: str
    tokens: int
    windows: int
    ladder: list[Rung]
    greedy: Parting
    layers: list[Layer]
    worst_tokens: list[WorstToken]
    kl_by_position: list[float]
    failures: list[str] = []
    """A sentence for each threshold that was missed."""

    @property
    def summary(self) -> str:
        windows = "1 window" if self.windows == 1 else f"{self.windows} windows"
        return f"{self.recipe} on the {self.on}: {self.tokens} tokens of {self.text} in {windows}"


class Thresholds(Record):
    max_kl: Annotated[float, Field(ge=0)] | None = None
    max_kl_p99: Annotated[float, Field(ge=0)] | None = None
    min_top1: Annotated[float, Field(ge=0, le=1)] | None = None
    max_perplexity_ratio: Annotated[float, Field(gt=0)] | None = None

    def missed_by(self, report: Report) -> list[str]:
        ratio = report.perplexity / report.float_perplexity
        ceilings = [
            ("KL", report.kl, self.max_kl),
            ("KL's 99th percentile", report.kl_p99, self.max_kl_p99),
            ("The perplexity ratio", ratio, self.max_perplexity_ratio),
        ]
        missed = [
            f"{name} is {value:.6g}, above the threshold of {limit:g}."
            for name, value, limit in ceilings
            if limit is not None and not value <= limit  # NaN misses too
        ]
        if self.min_top1 is not None and report.top1 < self.min_top1:
            missed.append(
                f"Top-token agreement is {report.top1:.6g}, "
                f"below the threshold of {self.min_top1:g}."
            )
        return missed
