"""An exported folder. Each file is checked against the manifest before it is handed out."""

import os
from pathlib import Path

from phi_qnn.configs.files import inside, user_path
from phi_qnn.errors import PhiQnnError
from phi_qnn.export.manifest import MANIFEST, TOKENIZER, FileRecord, Manifest, program_names
from phi_qnn.export.workspace import finish_commit
from phi_qnn.quantize.part import QuantizedPart, part_file
from phi_qnn.static_model.source import TOKENIZER_FILES


class Bundle:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self._verified: set[str] = set()

    @staticmethod
    def exists(path: str | os.PathLike[str]) -> bool:
        folder = user_path(path)
        finish_commit(folder)
        return (folder / MANIFEST).is_file()

    @classmethod
    def is_the_model(cls, path: str | os.PathLike[str]) -> bool:
        """For a path that may be a checkpoint. One that holds both stands for the checkpoint."""
        return not (user_path(path) / "config.json").exists() and cls.exists(path)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Bundle":
        if not cls.exists(path):
            raise PhiQnnError(
                f"{os.fspath(path)} is not a bundle: it has no {MANIFEST}. "
                "Make one with `phi-qnn export MODEL -o FOLDER`."
            )
        folder = user_path(path).absolute()
        bundle = cls(folder, Manifest.read(folder))
        for name, record in bundle.manifest.files.items():
            file = inside(folder, name)
            if not file.is_file():
                raise bundle._damaged(name, "is missing")
            if (size := file.stat().st_size) != record.size:
                raise bundle._damaged(name, f"has {size:,} bytes, not {record.size:,}")
        return bundle

    def file(self, name: str) -> Path:
        if name not in self.manifest.files:
            raise self._damaged(name, "is not in its manifest")
        if name not in self._verified:
            if FileRecord.of(self.folder / name) != self.manifest.files[name]:
                raise self._damaged(name, "does not match its checksum")
            self._verified.add(name)
        return self.folder / name

    def part(self, name: str) -> QuantizedPart:
        return QuantizedPart.read(self.file(part_file(name)))

    def tokenizer_folder(self) -> Path:
        # transformers reads these wherever they exist, whether the manifest lists them or not.
        for name in (f"{TOKENIZER}/{file}" for file in TOKENIZER_FILES):
            if (self.folder / name).exists():
                self.file(name)
        return self.folder / TOKENIZER

    def programs(self) -> list[Path]:
        self.manifest.compiled()
        return list(map(self.file, program_names(self.manifest.architecture, self.manifest.shape)))

    def _damaged(self, name: str, fault: str) -> PhiQnnError:
        return PhiQnnError(
            f"The bundle {self.folder} is damaged: {name} {fault}. "
            "Copy the bundle again, or export the model again."
        )
