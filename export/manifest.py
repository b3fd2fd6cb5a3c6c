"""manifest.json: what a bundle is, and the checksum of everything in it."""

import hashlib
import json
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from phi_qnn.configs.files import Record, read_mapping
from phi_qnn.configs.recipe import Recipe
from phi_qnn.configs.shape import Shape
from phi_qnn.errors import PhiQnnError, explained
from phi_qnn.quantize.encoding import Encoding
from phi_qnn.quantize.pipeline import HeldOutScore
from phi_qnn.static_model.architecture import Architecture

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PROGRAMS = ("model.pte", "model-long.pte")
TOKENIZER = "tokenizer"

FileName = Annotated[str, Field(pattern=r"^(model(-long)?\.pte|(weights|tokenizer)/\w[\w.]*)$")]


class FileRecord(Record):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(size=path.stat().st_size, sha256=digest)


class SourceRecord(Record):
    name: str
    revision: str | None


class WeightsRecord(Record):
    key: str
    """A digest of all that went into the weights: equal keys mean equal weights."""
    calibration_tokens: int
    held_out: HeldOutScore


class ProgramRecord(Record):
    soc: str
    qnn_release: str
    shards: list[list[str]]
    logits: Encoding
    key: str | None = None
    """A digest of all that went into the programs."""


class Manifest(Record):
    format_version: Literal[1] = 1
    source: SourceRecord
    architecture: Architecture
    shape: Shape
    recipe: Recipe
    weights: WeightsRecord
    program: ProgramRecord | None
    """None in a bundle that is quantized but not compiled."""
    files: dict[FileName, FileRecord]

    @model_validator(mode="after")
    def _shards_hold_the_model(self) -> Self:
        """Their parts become file names."""
        shards = self.program.shards if self.program else [self.architecture.parts]
        if not all(shards) or list(chain(*shards)) != self.architecture.parts:
            raise ValueError("its shards do not hold the model's parts")
        return self

    def compiled(self) -> ProgramRecord:
        if self.program is None:
            raise PhiQnnError(
                "This bundle is quantized but not compiled. "
                "Compile it with `phi-qnn export BUNDLE -o BUNDLE`."
            )
        return self.program

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        values = read_mapping(path)
        version = values.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise PhiQnnError(
                f"{folder} is a bundle of format version {version}, newer than this release "
                f"reads ({FORMAT_VERSION}). Upgrade phi-qnn."
            )
        remedy = "Restore it, or export the model again to an empty folder."
        with explained(f"{path} is damaged or not a bundle's manifest", remedy, ValueError):
            if values.pop("checksum", None) != digest_of(values):
                raise ValueError("its checksum does not match")
            return cls.model_validate(values)

    def write(self, folder: Path) -> None:
        values = self.model_dump(mode="json")
        text = json.dumps(values | {"checksum": digest_of(values)}, indent=1)
        (folder / MANIFEST).write_text(text + "\n")


def program_names(architecture: Architecture, shape: Shape) -> tuple[str, ...]:
    """model.pte, then the program with LongRoPE's long factors if the context needs one."""
    return PROGRAMS if architecture.rope_boundary(shape) else PROGRAMS[:1]


def digest_of(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def code_digest(*packages: str) -> str:
    """Part of every key under which work is reused, so that other code never reuses it."""
    root = Path(__file__).parents[1]
    files = sorted(file for package in packages for file in (root / package).glob("*.py"))
    return digest_of([file.read_bytes() for file in files])
