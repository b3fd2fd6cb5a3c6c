"""Quantization recipes: strict data, checked against the model and the chip before any work."""

import os
import re
from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from phi_qnn.configs.files import DATA, Record, read_mapping, user_path
from phi_qnn.configs.shape import any_case
from phi_qnn.configs.socs import Soc
from phi_qnn.errors import PhiQnnError, explained

DEFAULT_RECIPE = "16a8w"
_MAX_RECIPE_BYTES = 2**17

_BLOCK_MATRIX = re.compile(r"layers\.\d+\.\w+")
_CHANNEL_TILE = 32
_NARROW_ROW = 1280

Transform = Literal[
    "rotate_residual", "rotate_values", "rescale_mlp", "smooth_keys", "correct_bias"
]


class WeightFormat(Record):
    bits: Literal[4, 8]
    block: Literal[16, 32, 64, 128] | None = None
    """Columns that share a scale; without it, a whole row does."""

    @model_validator(mode="after")
    def _blocks_are_4_bit(self) -> Self:
        if self.block and self.bits != 4:
            raise ValueError("the NPU has block scales for 4-bit weights only")
        return self

    def for_width(self, columns: int) -> "WeightFormat":
        """Qualcomm's emulator can crash on blocks above 32 in rows narrower than any Phi's."""
        if self.block and self.block > _CHANNEL_TILE and columns < _NARROW_ROW:
            return self.model_copy(update={"block": _CHANNEL_TILE})
        return self

    def bytes_for(self, rows: int, columns: int) -> int:
        block = self.for_width(columns).block
        multipliers = rows * columns // block if block else 0
        return rows * columns * self.bits // 8 + multipliers


WIDE = WeightFormat(bits=8)


class Recipe(Record):
    name: str = "custom"
    weights: WeightFormat
    head: WeightFormat = WeightFormat(bits=8)
    embedding_bits: Literal[8, 16] = 8
    cache_bits: Literal[8, 16] = 16
    overrides: dict[str, WeightFormat] = Field(default_factory=dict)
    """By tensor name or pattern, such as `layers.*.down`; the last match wins."""
    rounding: Annotated[Literal["nearest", "gptq"], any_case] = "nearest"
    transforms: tuple[Annotated[Transform, any_case], ...] = (
        "rotate_residual",
        "rotate_values",
        "rescale_mlp",
        "smooth_keys",
        "correct_bias",
    )
    max_kl: float = Field(default=2.0, gt=0)
    """An export whose held-out sample scores worse than this fails."""

    def format_of(self, tensor: str) -> WeightFormat:
        matches = [form for pattern, form in self.overrides.items() if fnmatchcase(tensor, pattern)]
        return matches[-1] if matches else self.head if tensor == "head" else self.weights

    def may_widen(self, tensor: str) -> bool:
        """A size budget leaves alone the matrices that the recipe names itself."""
        return self.format_of(tensor) is self.weights and self.weights.bits == 4

    def stems_from(self, other: "Recipe") -> bool:
        """The same as `other`, but for the overrides that a size budget adds."""
        kept = {
            key: form
            for key, form in self.overrides.items()
            if not (_BLOCK_MATRIX.fullmatch(key) and form == WIDE and other.may_widen(key))
        }
        return self.model_copy(update={"overrides": kept}) == other

    def check_tensors(self, shapes: dict[str, tuple[int, int]]) -> None:
        for pattern in self.overrides:
            if not any(fnmatchcase(tensor, pattern) for tensor in shapes):
                raise PhiQnnError(
                    f"The recipe's override {pattern!r} matches no tensor. "
                    "Use names such as layers.0.q, layers.*.down or head."
                )
        for tensor, (_, columns) in shapes.items():
            block = self.format_of(tensor).for_width(columns).block
            # A row that ends inside a tile of channels compiles, but gives wrong sums.
            if block and columns % (multiple := max(block, _CHANNEL_TILE)):
                raise PhiQnnError(
                    f"{tensor} has {columns} columns, and blocks of {block} need a multiple of "
                    f"{multiple}. "
                    "Use a recipe with smaller blocks or none, such as 16a4w."
                )

    def check_soc(self, soc: Soc) -> None:
        if feature := self._missing_feature(soc):
            fit = [name for name in recipe_names() if not load_recipe(name)._missing_feature(soc)]
            raise PhiQnnError(
                f"The recipe {self.name} needs {feature}, which the NPU of {soc.name} "
                f"(V{soc.htp}) lacks. Recipes that fit it: {', '.join(fit)}."
            )

    def _missing_feature(self, soc: Soc) -> str | None:
        forms = (self.weights, self.head, *self.overrides.values())
        if any(form.block for form in forms) and not soc.has_block_scales:
            return "block-wise scales"
        return "a 16-bit cache" if self.cache_bits == 16 and not soc.has_16_bit_cache else None


def recipe_names() -> list[str]:
    return sorted(path.stem for path in (DATA / "recipes").glob("*.yaml"))


def load_recipe(name_or_file: str | os.PathLike[str]) -> Recipe:
    name = os.fspath(name_or_file).strip().lower()
    built_in = name in recipe_names()
    path = DATA / "recipes" / f"{name}.yaml" if built_in else user_path(name_or_file)
    if not path.exists():
        raise PhiQnnError(
            f"Unknown recipe {os.fspath(name_or_file)!r}. "
            f"Choose one of {', '.join(recipe_names())}, or give a recipe file."
        )
    with explained(f"The recipe {path} is not valid", "Correct that file.", ValueError):
        return Recipe.model_validate({"name": path.stem} | read_mapping(path, _MAX_RECIPE_BYTES))
