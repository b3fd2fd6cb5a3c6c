"""`plan`, `quantize_model` and `export_model`: from a checkpoint to a bundle."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, Unpack

from phi_qnn.configs.files import user_path
from phi_qnn.configs.shape import Lookahead
from phi_qnn.configs.socs import DEFAULT_SOC, load_soc
from phi_qnn.errors import PhiQnnError
from phi_qnn.export.bundle import Bundle
from phi_qnn.export.compiler import Compiler
from phi_qnn.export.manifest import FileRecord, Manifest, program_names
from phi_qnn.export.plan import Plan, make_plan
from phi_qnn.export.shards import ShardPlanner
from phi_qnn.export.toolchain import library_folder
from phi_qnn.export.weights import BundleWeights, CheckpointWeights, WeightsSource
from phi_qnn.export.workspace import open_workspace

PathLike = str | os.PathLike[str]


class Settings(TypedDict, total=False):
    """None, like leaving a setting out, means the default, or the source bundle's own value."""

    ptq: PathLike | None
    model_mode: str | None
    prefill_ar_len: int | None
    max_seq_len: int | None
    lookahead: Lookahead | None
    calib: PathLike | Sequence[PathLike] | None
    calib_tokens: int | None
    size_budget: int | None


def plan(
    model: PathLike,
    *,
    soc: str | None = None,
    num_sharding: int | None = None,
    **settings: Unpack[Settings],
) -> Plan:
    """Sizes, shards and limits, from the config alone, so before any size budget is spent."""
    return _Job.of(model, soc, num_sharding, settings).plan()


def quantize_model(model: PathLike, output: PathLike, **settings: Unpack[Settings]) -> Bundle:
    """Write a bundle for the simulator, which `export_model` can compile for any chip."""
    job = _Job.of(model, None, None, settings)
    return job.write(output, compiled=False)


def export_model(
    model: PathLike,
    output: PathLike,
    *,
    soc: str | None = None,
    num_sharding: int | None = None,
    jobs: int | None = None,
    **settings: Unpack[Settings],
) -> Bundle:
    """Quantize a checkpoint, or take a bundle's weights, and compile them for a chip."""
    if jobs is not None and jobs < 1:
        raise PhiQnnError(f"Cannot compile with {jobs} jobs. Use 1 or more, or leave it out.")
    library_folder()
    job = _Job.of(model, soc, num_sharding, settings)
    return job.write(output, compiled=True, jobs=jobs)


@dataclass
class _Job:
    source: WeightsSource
    planner: ShardPlanner
    num_sharding: int | None

    @classmethod
    def of(
        cls, model: PathLike, soc: str | None, num_sharding: int | None, settings: Settings
    ) -> "_Job":
        for name in settings.keys() - Settings.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        chip = None if soc is None else load_soc(soc)
        kind = BundleWeights if Bundle.is_the_model(model) else CheckpointWeights
        source = kind(model, *map(settings.get, ("ptq", "calib", "calib_tokens", "size_budget")))
        lengths = ("model_mode", "prefill_ar_len", "max_seq_len", "lookahead")
        shape = source.shape.changed(**{name: settings.get(name) for name in lengths})
        before = source.program
        chip = chip or load_soc(before.soc if before else DEFAULT_SOC)
        if before and num_sharding is None:
            num_sharding = len(before.shards)
        planner = ShardPlanner(
            source.architecture, source.recipe, shape, chip, source.calibration_tokens
        )
        return cls(source, planner, num_sharding)

    def plan(self) -> Plan:
        return make_plan(self.planner, self.num_sharding)

    def write(self, output: PathLike, compiled: bool, jobs: int | None = None) -> Bundle:
        folder = user_path(output).absolute()
        planner, source = self.planner, self.source
        programs = program_names(planner.architecture, planner.shape) if compiled else ()
        self._check()
        with _explained_disk(folder):
            source.prepare(planner)
            planner.recipe = source.recipe
            self._check()  # again, since a size budget widens some tensors
            names = [*programs, *source.file_names()]
            with open_workspace(folder, source.key, names) as workspace, ExitStack() as running:
                staging, compiler = workspace.staging, None
                if compiled:
                    shards = planner.deal(self.num_sharding)
                    compiler = Compiler(planner, shards, staging, source.key, workspace.logs)
                if unchanged := self._whole_bundle(folder, compiler):
                    workspace.discard()
                    return unchanged
                if compiler:
                    running.enter_context(compiler.writing_to(staging, jobs))
                weights = source.stage(workspace, compiler.part_written if compiler else None)
                # One thread, which fills the time that the compile workers leave idle.
                hasher = ThreadPoolExecutor(1)
                running.callback(hasher.shutdown, cancel_futures=True)
                records = hasher.map(FileRecord.of, (staging / n for n in source.file_names()))
                program = compiler.finish() if compiler else None
                files = {name: FileRecord.of(staging / name) for name in programs}
                manifest = Manifest(
                    source=source.record,
                    architecture=planner.architecture,
                    shape=planner.shape,
                    recipe=planner.recipe,
                    weights=weights,
                    program=program,
                    files=files | dict(zip(source.file_names(), records)),
                )
                workspace.commit(manifest)
        return Bundle(folder, manifest)

    def _check(self) -> None:
        if broken := self.plan().broken_limits:
            raise PhiQnnError(" ".join(broken))

    def _whole_bundle(self, folder: Path, compiler: Compiler | None) -> Bundle | None:
        """The bundle in this folder, if it already holds all that would be written."""
        with suppress(PhiQnnError):
            bundle = Bundle.open(folder)
            manifest, program = bundle.manifest, bundle.manifest.program
            same = (manifest.weights.key, manifest.shape) == (self.source.key, self.planner.shape)
            if same and (not compiler or (program and program.key == compiler.key)):
                for name in manifest.files:
                    bundle.file(name)
                return bundle
        return None


@contextmanager
def _explained_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PhiQnnError(
            f"Cannot write the bundle {folder}: {error}. Make sure that it is a writable folder "
            "with free disk space, then run the same command again to go on where it stopped."
        ) from error
