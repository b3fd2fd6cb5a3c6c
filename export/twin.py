"""The emulator's twin of a bundle's programs: the same graphs, compiled with sharing off."""

import shutil
from pathlib import Path

from filelock import FileLock

from phi_qnn.configs.socs import DEFAULT_SOC, load_soc
from phi_qnn.export.bundle import Bundle
from phi_qnn.export.compiler import SHARDS, Compiler, Stage
from phi_qnn.export.manifest import FileRecord, digest_of
from phi_qnn.export.shards import ShardPlanner
from phi_qnn.export.workspace import empty_but_for, scratch
from phi_qnn.quantize.part import part_file


def emulator_stages(bundle: Bundle) -> list[Stage]:
    """Compiled on first use, and kept in the bundle's hidden folder if that is writable."""
    manifest, program = bundle.manifest, bundle.manifest.program
    for part in manifest.architecture.parts:
        bundle.file(part_file(part))
    soc = load_soc(program.soc if program else DEFAULT_SOC)
    planner = ShardPlanner(manifest.architecture, manifest.recipe, manifest.shape, soc)
    shards = program.shards if program else planner.deal()
    logs = scratch(bundle.folder, "logs")
    compiler = Compiler(planner, shards, bundle.folder, manifest.weights.key, logs, True)
    with FileLock(scratch(bundle.folder, "emulator.lock")):
        folder = empty_but_for(scratch(bundle.folder, "emulator"), compiler.key)
        stages = compiler.stages(folder)
        programs = [path for stage in stages for path in stage.programs]

        def seal() -> Path:
            return folder / digest_of([FileRecord.of(path) for path in programs])

        if not (all(path.is_file() for path in programs) and seal().exists()):
            with compiler.writing_to(folder):
                compiler.finish()
            seal().touch()
            shutil.rmtree(folder / SHARDS)
    return stages
