"""The one folder on the phone that phi-qnn writes to."""

import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from shlex import quote
from typing import NamedTuple, Self

from phi_qnn.errors import PhiQnnError, explained
from phi_qnn.export.manifest import FileRecord
from phi_qnn.progress import progress
from phi_qnn.runner.device.adb import Phone

PARENT = "/data/local/tmp"
ROOT = f"{PARENT}/phi-qnn"
PARTIAL = ".part"


@dataclass(frozen=True)
class HostFile:
    path: Path
    size: int
    sha256: str

    @classmethod
    def read(cls, path: Path) -> Self:
        remedy = "Correct that file's permissions."
        with explained(f"Cannot read {path}", remedy, OSError):
            return cls(path, **dict(FileRecord.of(path)))


class Entry(NamedTuple):
    size: int
    version: str
    """Changes whenever the file is written."""


class PhoneFolder:
    def __init__(self, phone: Phone) -> None:
        self.phone = phone
        self._checksums: dict[tuple[str, Entry], str] = {}

    def shell(self, script: str) -> str:
        return self.phone.shell(f"cd {ROOT} || exit; {script}")

    def listing(self) -> dict[str, Entry]:
        files = "find . -maxdepth 2 -type f -exec stat -c '%s|%i %z|%n' {} +"
        # A file that another command removes meanwhile is no failure.
        text = self.phone.shell(f"cd {ROOT} && {files}; true")
        rows = re.findall(r"^(\d+)\|(.*?)\|\./(.*)$", text, re.MULTILINE)
        return {name: Entry(int(size), version) for size, version, name in rows}

    def size(self, *names: str) -> int:
        return sum(entry.size for name, entry in self.listing().items() if name in names)

    def differing(self, files: Mapping[str, HostFile]) -> dict[str, HostFile]:
        """The files of which the phone has no identical copy."""
        listing = self.listing()
        return {
            name: file
            for name, file in files.items()
            if name not in listing
            or listing[name].size != file.size
            or self._checksum(name, listing[name]) != file.sha256
        }

    def _checksum(self, name: str, entry: Entry) -> str:
        # Hashing a model takes seconds, which each turn of a chat should not pay again.
        if (name, entry) not in self._checksums:
            self._checksums[name, entry] = self._sha256(name)
        return self._checksums[name, entry]

    def _sha256(self, name: str) -> str:
        return self.shell(f"sha256sum {quote(name)}").partition(" ")[0]

    def remove(self, *names: str) -> None:
        paths = (quote(f"{ROOT}/{name}{suffix}") for name in names for suffix in ("", PARTIAL))
        self.phone.shell(f"rm -f {' '.join(paths)}")

    def push(self, name: str, file: HostFile) -> None:
        """A file gets its name only after its checksum has matched on the phone."""
        partial = name + PARTIAL
        self.phone.shell(f"mkdir -p {quote(str(PurePosixPath(ROOT, name).parent))}")
        with progress(f"Pushing {name}", file.size) as advance:
            sizes = [0]

            def show_arrived() -> None:
                sizes.append(self.size(partial))
                advance(sizes[-1] - sizes[-2])

            self.phone.push(file.path, f"{ROOT}/{partial}", show_arrived)
            advance(file.size - sizes[-1])
        if self._sha256(partial) != file.sha256:
            self.remove(name)
            raise PhiQnnError(
                f"{name} arrived on the phone damaged, or {file.path} changed meanwhile. "
                "Check the cable, and run the command again."
            )
        self.shell(f"chmod 755 {quote(partial)} && mv {quote(partial)} {quote(name)}")
        self._checksums[name, self.listing()[name]] = file.sha256

    @contextmanager
    def scratch(self) -> Iterator[str]:
        """A folder for one run. What a lost link leaves behind goes a day later."""
        name = f"runs/{uuid.uuid4().hex}"
        self.shell(f"mkdir -p {name}")
        with suppress(PhiQnnError):
            # Not -mtime +0, which to Android's find means older than a second.
            self.shell("find runs -mindepth 1 -maxdepth 1 -mmin +1440 -exec rm -rf {} +")
        try:
            yield name
        finally:
            with suppress(PhiQnnError):
                self.shell(f"rm -rf {name}")
