"""The runner binary and Qualcomm's libraries: where they are, and whether they fit a bundle."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from packaging.version import Version

from phi_qnn.configs.files import user_path
from phi_qnn.configs.socs import Soc
from phi_qnn.errors import PhiQnnError
from phi_qnn.runner.device.checks import Finding
from phi_qnn.runner.device.folder import HostFile, PhoneFolder

RUNNER = "qnn_llama_runner"
BACKEND = "libqnn_executorch_backend.so"
# Only compiling on the phone should need it, but ExecuTorch's own script always pushes it.
OPTIONAL_LIBRARY = "libQnnHtpPrepare.so"
BUILD_GUIDE = "https://docs.pytorch.org/executorch/main/backends-qualcomm.html"

_BUILD_PLACES = {RUNNER: "examples/qualcomm/oss_scripts/llama", BACKEND: "backends/qualcomm"}
# Both patterns also serve the phone's grep. Runners stopped reading this method after 1.3.1.
_OLD_RUNNER = "get_kv_io_bit_width"
_RELEASE_STAMP = r"v[0-9]+\.[0-9]+\.[0-9]+\.[0-9]{6}"


class Runtime:
    """Each file is the host's if the host has it, else what an earlier push left on the phone."""

    def __init__(
        self, folder: PhoneFolder, soc: Soc, build_folder: Path | None, push: bool = True
    ) -> None:
        self._folder = folder
        self._libraries = [
            "libQnnHtp.so",
            "libQnnSystem.so",
            f"libQnnHtpV{soc.htp}Stub.so",
            f"libQnnHtpV{soc.htp}Skel.so",
        ]
        self.files: dict[str, HostFile] = {}
        if not push:
            return
        build_folder = build_folder and user_path(build_folder)
        if build_folder and not build_folder.is_dir():
            raise PhiQnnError(
                f"The build folder {build_folder} does not exist. Give ExecuTorch's Android build "
                f"folder, usually build-android; {BUILD_GUIDE} tells how to make it."
            )
        for name in (RUNNER, BACKEND, OPTIONAL_LIBRARY, *self._libraries):
            paths = (place / name for place in _places(name, soc, build_folder))
            if path := next(filter(Path.is_file, paths), None):
                self.files[name] = HostFile.read(path)

    def check_runner(self) -> Finding:
        remedy = (
            f"Build ExecuTorch 1.4.0 or later for Android as {BUILD_GUIDE} describes, "
            "and pass its build folder with --build-folder."
        )
        if missing := self._missing([RUNNER, BACKEND]):
            return Finding("runner", "failed", f"{missing} {remedy}")
        if self._search(RUNNER, _OLD_RUNNER):
            old = f"The runner {self._where(RUNNER)} is too old: ExecuTorch 1.3.1 or earlier."
            return Finding("runner", "failed", f"{old} {remedy}")
        return Finding("runner", "ok", f"{RUNNER} {self._where(RUNNER)}")

    def check_libraries(self, compiled_with: str | None) -> Finding:
        wanted = f"QNN {compiled_with} or later" if compiled_with else "one QNN release"
        remedy = (
            f"Take the Android libraries of {wanted} from Qualcomm's QNN SDK: "
            "set QNN_SDK_ROOT to it, or copy them into the --build-folder."
        )
        if missing := self._missing(self._libraries):
            return Finding("libraries", "failed", f"{missing} {remedy}")
        stamps = {name: self._search(name, _RELEASE_STAMP) for name in self._libraries}
        releases = {name: _release(stamp) for name, stamp in stamps.items() if stamp}
        found = set(releases.values())
        if len(found) > 1:
            mix = ", ".join(f"{name} is {release}" for name, release in releases.items())
            return Finding("libraries", "failed", f"The QNN libraries are mixed: {mix}. {remedy}")
        if found and compiled_with and min(found) < _release(compiled_with):
            old = f"The QNN libraries are too old for the compiler: they are {min(found)}."
            return Finding("libraries", "failed", f"{old} {remedy}")
        if unknown := ", ".join(name for name in stamps if name not in releases):
            doubt = f"The release of {unknown} is unknown. The libraries must be from {wanted}."
            return Finding("libraries", "warning", doubt)
        return Finding("libraries", "ok", f"QNN {min(found)} {self._where(self._libraries[0])}")

    def _missing(self, names: list[str]) -> str:
        present = {*self.files, *self._folder.listing()}
        absent = [name for name in names if name not in present]
        return f"Missing on the phone, with no copy to push: {', '.join(absent)}." if absent else ""

    def _where(self, name: str) -> str:
        return f"in {self.files[name].path.parent}" if name in self.files else "on the phone"

    def _search(self, name: str, pattern: str) -> str:
        """The first match among a file's bytes."""
        if name not in self.files:
            return self._folder.shell(f"grep -aoE {quote(pattern)} {quote(name)} | head -n 1")
        match = re.search(pattern.encode(), self.files[name].path.read_bytes())
        return match[0].decode() if match else ""


def _places(name: str, soc: Soc, build_folder: Path | None) -> Iterator[Path]:
    if build_folder:
        yield from (build_folder / _BUILD_PLACES.get(name, ""), build_folder)
    if sdk := os.environ.get("QNN_SDK_ROOT"):
        yield Path(sdk, "lib/aarch64-android")
        yield Path(sdk, f"lib/hexagon-v{soc.htp}/unsigned")


def _release(text: str) -> Version:
    """Without the build's time stamp."""
    return Version(".".join(re.findall(r"\d+", text)[:3]))
