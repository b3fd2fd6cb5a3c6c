"""Getting a bundle onto a phone: the checks, then the files that differ."""

import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from phi_qnn.configs.socs import load_soc
from phi_qnn.errors import PhiQnnError
from phi_qnn.export.bundle import Bundle
from phi_qnn.export.manifest import PROGRAMS, TOKENIZER
from phi_qnn.export.shards import cache_bytes
from phi_qnn.runner.device import checks
from phi_qnn.runner.device.adb import Phone
from phi_qnn.runner.device.folder import HostFile, PhoneFolder
from phi_qnn.runner.device.id_tokenizer import IdTokenizer
from phi_qnn.runner.device.runtime import Runtime
from phi_qnn.runner.device.staging import ID_TOKENIZER, files_under
from phi_qnn.runner.tokenizer_patch import write_patched_tokenizer
from phi_qnn.static_model.tokenizer import Tokenizer

PROGRAM, LONG_PROGRAM = PROGRAMS


class Deployment:
    def __init__(
        self,
        bundle: Bundle,
        tokenizer: Tokenizer,
        phone: Phone,
        build_folder: Path | None,
        skip_push: bool = False,
    ) -> None:
        self._manifest, self._skip_push = bundle.manifest, skip_push
        self._soc = load_soc(bundle.manifest.compiled().soc)
        self.folder = PhoneFolder(phone)
        self._runtime = Runtime(self.folder, self._soc, build_folder, push=not skip_push)
        records = bundle.manifest.files
        self._programs = {p.name: HostFile(p, **dict(records[p.name])) for p in bundle.programs()}
        self.ids = IdTokenizer.standing_in_for(tokenizer, bundle.manifest.architecture.vocab_size)
        self._temporary = TemporaryDirectory()
        self._tokenizers = self._write_tokenizers(tokenizer, Path(self._temporary.name))
        self._warned: set[checks.Finding] = set()

    def close(self) -> None:
        self._temporary.cleanup()

    def _write_tokenizers(self, tokenizer: Tokenizer, folder: Path) -> dict[str, HostFile]:
        self.ids.write(folder / ID_TOKENIZER)
        if tokenizer.exists and not self._skip_push:
            try:
                write_patched_tokenizer(tokenizer, folder / TOKENIZER)
            except PhiQnnError as error:
                # It serves people who start the runner by hand. Our own runs do without it.
                print(f"The phone gets no copy of the tokenizer. {error}", file=sys.stderr)
        return {name: HostFile.read(folder / name) for name in files_under(folder)}

    def _to_push(self, program: str) -> dict[str, HostFile]:
        files = self._runtime.files | self._tokenizers | {program: self._programs[program]}
        return self.folder.differing(files)

    def findings(self, program: str = PROGRAM) -> Iterator[checks.Finding]:
        """Changes nothing on the phone."""
        phone = self.folder.phone
        yield checks.check_chip(checks.chip_name(phone), self._soc)
        cache = cache_bytes(
            self._manifest.architecture, self._manifest.recipe, self._manifest.shape.max_seq_len
        )
        yield checks.check_memory(phone, self._programs[program].size + cache)
        yield checks.check_storage(self.folder, {} if self._skip_push else self._to_push(program))
        yield self._runtime.check_runner()
        yield self._runtime.check_libraries(self._manifest.compiled().qnn_release)

    def prepare(self, program: str) -> None:
        """Before each run, since another command may have put its own model there meanwhile."""
        findings = [finding for finding in self.findings(program) if finding not in self._warned]
        self._warned.update(finding for finding in findings if finding.status == "warning")
        checks.require(findings)
        files = self._to_push(program)
        if files and self._skip_push:
            raise PhiQnnError(
                f"The phone does not have this bundle's {', '.join(files)}. "
                "Run once without --skip_push."
            )
        if files:
            # The old files go first, to make room. A new model outdates the long program too.
            self.folder.remove(*files, *([LONG_PROGRAM] if self._outdates_long(files) else []))
        for name, file in files.items():
            self.folder.push(name, file)

    def _outdates_long(self, to_push: dict[str, HostFile]) -> bool:
        own = self._programs.get(LONG_PROGRAM)
        return PROGRAM in to_push and (not own or bool(self.folder.differing({LONG_PROGRAM: own})))
