"""The two ways an export comes by its quantized weights: from a checkpoint, or from a bundle."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from phi_qnn.configs.files import user_path
from phi_qnn.configs.recipe import DEFAULT_RECIPE, Recipe, load_recipe
from phi_qnn.configs.shape import Shape
from phi_qnn.errors import BrokenModelError, PhiQnnError
from phi_qnn.export.bundle import Bundle
from phi_qnn.export.manifest import (
    PROGRAMS,
    TOKENIZER,
    ProgramRecord,
    SourceRecord,
    WeightsRecord,
    code_digest,
    digest_of,
)
from phi_qnn.export.shards import ShardPlanner
from phi_qnn.export.workspace import Workspace
from phi_qnn.progress import progress
from phi_qnn.quantize import pipeline
from phi_qnn.quantize.budget import spend_budget
from phi_qnn.quantize.part import part_file
from phi_qnn.quantize.texts import CALIBRATION_SAMPLE, HELD_OUT_SAMPLE, read_token_ids, share_out
from phi_qnn.static_model.architecture import Architecture
from phi_qnn.static_model.checkpoint import Checkpoint
from phi_qnn.static_model.tokenizer import Tokenizer


class WeightsSource(ABC):
    """Making one is quick and reads no weights. `prepare` settles `recipe` and `key`."""

    architecture: Architecture
    recipe: Recipe
    shape: Shape
    record: SourceRecord
    key: str
    program: ProgramRecord | None = None
    """What the source was compiled for, if it was."""
    calibration_tokens = 0
    """Still to be run."""

    def prepare(self, planner: ShardPlanner) -> None:  # noqa: B027
        """Check all input, before anything is written."""

    @abstractmethod
    def file_names(self) -> list[str]: ...

    @abstractmethod
    def stage(self, workspace: Workspace, written: Callable[[str], None] | None) -> WeightsRecord:
        """Put the weights and the tokenizer in the staging folder.

        `written` hears of each part that had to be quantized, or was in a stopped run.
        """


class BundleWeights(WeightsSource):
    def __init__(self, path: str | os.PathLike[str], ptq: Any = None, *calibration: Any) -> None:
        self.bundle = Bundle.open(path)
        manifest = self.bundle.manifest
        self.architecture, self.recipe = manifest.architecture, manifest.recipe
        self.shape, self.record, self.key = manifest.shape, manifest.source, manifest.weights.key
        self.program = manifest.program
        recalibrate = any(setting is not None for setting in calibration)
        if recalibrate or (ptq is not None and not self.recipe.stems_from(load_recipe(ptq))):
            raise PhiQnnError(
                f"{path} is already quantized, with the recipe {self.recipe.name} as it was "
                "then. To change the recipe or the calibration, export from its original, "
                f"{self.record.name}."
            )

    def file_names(self) -> list[str]:
        return [name for name in self.bundle.manifest.files if name not in PROGRAMS]

    def stage(self, workspace: Workspace, written: Callable[[str], None] | None) -> WeightsRecord:
        for name in self.file_names():
            _copy(self.bundle.file(name), workspace.staging / name)
        return self.bundle.manifest.weights


class CheckpointWeights(WeightsSource):
    def __init__(
        self,
        model: str | os.PathLike[str],
        ptq: Any = None,
        calib: Any = None,
        calib_tokens: Any = None,
        size_budget: Any = None,
    ) -> None:
        self.recipe = load_recipe(DEFAULT_RECIPE if ptq is None else ptq)
        files = calib if isinstance(calib, list | tuple) else [calib or CALIBRATION_SAMPLE]
        self._calib = [user_path(file) for file in files]
        self.calibration_tokens = (
            pipeline.CALIBRATION_TOKENS if calib_tokens is None else calib_tokens
        )
        self._size_budget = size_budget
        pipeline.check_calibration_length(self.calibration_tokens)
        self.checkpoint = checkpoint = Checkpoint.open(model)
        self.architecture, self.shape = checkpoint.architecture, Shape()
        self.record = SourceRecord(name=checkpoint.source.name, revision=checkpoint.source.revision)
        self.tokenizer = Tokenizer(checkpoint.folder)

    def prepare(self, planner: ShardPlanner) -> None:
        spare_bytes = 0
        if self._size_budget is not None:
            smallest = planner.context_bytes(self.architecture.parts)
            # The estimate can be a little low, and a budget is a ceiling.
            spare_bytes = int(self._size_budget / 1.02 - smallest) // planner.weight_copies
            if spare_bytes < 0:
                raise PhiQnnError(
                    f"The recipe {self.recipe.name} already needs {smallest * 1.02 / 1e6:.1f} MB, "
                    "over the size budget. Raise the budget, or start from a smaller recipe."
                )
        samples = [
            read_token_ids(path, self.tokenizer, self.calibration_tokens) for path in self._calib
        ]
        self._calibration = share_out(samples, self.calibration_tokens)
        self._held_out = read_token_ids(HELD_OUT_SAMPLE, self.tokenizer, pipeline.HELD_OUT_TOKENS)
        pipeline.check_calibration_length(len(self._calibration))
        self._first = self.tokenizer.first_tokens()
        self.architecture.check_token_ids(self._calibration + self._held_out + self._first)
        stats = {str(path): path.stat() for path in self.checkpoint.weight_files()}
        self.recipe = spend_budget(self.checkpoint, self.recipe, self._calibration, spare_bytes)
        self.key = digest_of(
            [
                {path: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()},
                [path.read_bytes() for path in self.tokenizer.files()],
                [self.architecture, self.recipe],
                [self._calibration, self._held_out],
                code_digest("configs", "static_model", "quantize"),
            ]
        )

    def file_names(self) -> list[str]:
        tokenizer = [f"{TOKENIZER}/{path.name}" for path in self.tokenizer.files()]
        return [*map(part_file, self.architecture.parts), *tokenizer]

    def stage(self, workspace: Workspace, written: Callable[[str], None] | None) -> WeightsRecord:
        with suppress(PhiQnnError):  # no bundle yet, or a damaged one
            previous = BundleWeights(workspace.output)
            if previous.key == self.key:
                return previous.stage(workspace, written)
        for path in self.tokenizer.files():
            _copy(path, workspace.staging / TOKENIZER / path.name)
        quantizer = pipeline.Quantizer(
            self.checkpoint,
            self.recipe,
            self._calibration,
            self._held_out,
            self._first,
            workspace.staging,
        )
        with progress("Quantizing", len(self.architecture.parts)) as advance:
            for part in _run_or_discard(quantizer, workspace):
                if written:
                    written(part)
                advance(1)
        score = quantizer.score()
        tokens = quantizer.calibration_tokens
        return WeightsRecord(key=self.key, calibration_tokens=tokens, held_out=score)


def _run_or_discard(quantizer: pipeline.Quantizer, workspace: Workspace) -> Iterator[str]:
    try:
        yield from quantizer.run()
    except BrokenModelError:
        workspace.discard()
        raise


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(exist_ok=True)
    shutil.copyfile(source, destination)
