"""The emulator's twin of a bundle's programs: the same graphs, compiled with sharing off."""

from pathlib import Path

from filelock import FileLock

from phi_qnn.configs.socs import DEFAULT_SOC, load_soc
from phi_qnn.export.bundle import Bundle
from phi_qnn.export.compiler import Compiler
from phi_qnn.export.manifest import PROGRAMS, FileRecord
from phi_qnn.export.shards import ShardPlanner
from phi_qnn.export.workspace import empty_but_for, private


def emulator_programs(bundle: Bundle) -> list[Path]:
    """Compiled on first use, and kept in the bundle's hidden folder."""
    manifest, program = bundle.manifest, bundle.manifest.program
    bundle.files_in("weights")
    soc = load_soc(program.soc if program else DEFAULT_SOC)
    planner = ShardPlanner(manifest.architecture, manifest.recipe, manifest.shape, soc)
    shards = program.shards if program else planner.deal()
    logs = private(bundle.folder, "logs")
    compiler = Compiler(planner, shards, bundle.folder, manifest.weights.key, logs, True)
    names = PROGRAMS if manifest.architecture.rope_boundary(manifest.shape) else PROGRAMS[:1]
    with FileLock(private(bundle.folder, "emulator.lock")):
        folder = empty_but_for(private(bundle.folder, "emulator"), compiler.key)
        programs = [folder / name for name in names]

        def seal() -> Path:
            return folder / "-".join(FileRecord.of(path).sha256[:32] for path in programs)

        if not (all(path.is_file() for path in programs) and seal().exists()):
            compiler.build(folder)
            seal().touch()
    return programs
