"""Where an export works, and how its result replaces the previous bundle in one step.

Work happens in a hidden folder inside the output. Renaming that work to `ready` is the commit;
its files then move into place, and whoever finds `ready` still there finishes the move.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from phi_qnn.configs.files import inside
from phi_qnn.errors import PhiQnnError
from phi_qnn.export.manifest import MANIFEST, Manifest

_PRIVATE = ".phi-qnn"


def private(folder: Path, name: str) -> Path:
    """A place in a bundle for the tool's own use, which may be deleted at any time."""
    root = folder / _PRIVATE
    entries = (Path(top, entry) for top, dirs, files in os.walk(root) for entry in dirs + files)
    for link in filter(Path.is_symlink, chain([root], entries)):
        raise PhiQnnError(f"{link} is a link, which phi-qnn did not make. Delete {root}.")
    return root / name


def scratch(folder: Path, name: str) -> Path:
    """`private`, or for a read-only bundle a place that lasts as long as this process."""
    writable = all(os.access(p, os.W_OK) for p in (folder, folder / _PRIVATE) if p.exists())
    return private(folder if writable else Path(_stand_in(folder).name), name)


@cache
def _stand_in(folder: Path) -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="phi-qnn-")


def empty_but_for(folder: Path, key: str) -> Path:
    """The subfolder for work under this key. Work under any other is stale, and goes."""
    for other in folder.glob("*/"):
        if other.name != key:
            shutil.rmtree(other)
    (folder / key).mkdir(parents=True, exist_ok=True)
    return folder / key


class Workspace:
    def __init__(self, output: Path, key: str) -> None:
        self.output = output
        self.staging = empty_but_for(private(output, "work"), key)
        self.logs = private(output, "logs")

    def commit(self, manifest: Manifest) -> None:
        check_free(self.output, manifest.files)
        manifest.write(self.staging)
        self.staging.rename(private(self.output, "ready"))
        _move_into_place(self.output)

    def discard(self) -> None:
        shutil.rmtree(self.staging)


@contextmanager
def open_workspace(output: Path, key: str, names: Iterable[str]) -> Iterator[Workspace]:
    """Holds the output's lock. `names` are the files that the export is going to write."""
    created = not output.exists()
    finish_commit(output)
    check_free(output, names)
    try:
        lock = FileLock(private(output, "lock")).acquire(timeout=0)
    except Timeout:
        raise PhiQnnError(
            f"Another export is writing to {output}. Wait for it, or choose another folder."
        ) from None
    with lock:
        workspace = Workspace(output, key)
        try:
            yield workspace
        finally:
            nothing_kept = not (workspace.staging.exists() or private(output, "ready").exists())
            if nothing_kept and not (output / MANIFEST).exists():
                shutil.rmtree(output / _PRIVATE)
                with suppress(OSError):
                    if created:
                        output.rmdir()


def check_free(output: Path, names: Iterable[str]) -> None:
    """Refuse to write over anything but the previous bundle's own files."""
    ours = _own_files(output)
    for name in names:
        path = inside(output, name)
        if (os.path.lexists(path) and name not in ours) or path.is_dir() or path.parent.is_file():
            raise PhiQnnError(
                f"{path} is in the way, and phi-qnn did not write it. "
                "Move it, or choose another output folder."
            )


def finish_commit(output: Path) -> None:
    if (output / _PRIVATE / "ready").exists():
        with FileLock(private(output, "lock")):
            _move_into_place(output)


def _own_files(output: Path) -> set[str]:
    return set(Manifest.read(output).files) if (output / MANIFEST).exists() else set()


def _move_into_place(output: Path) -> None:
    """Safe to repeat from any point: the old manifest stays until the last step."""
    ready = private(output, "ready")
    if (ready / MANIFEST).exists():
        names = Manifest.read(ready).files
        for name in _own_files(output) - set(names):
            inside(output, name).unlink(missing_ok=True)
        for name in [*names, MANIFEST]:
            if inside(ready, name).exists():
                inside(output, name).parent.mkdir(exist_ok=True)
                (ready / name).replace(output / name)
    for leftover in (ready, private(output, "emulator")):
        shutil.rmtree(leftover, ignore_errors=True)
