"""The link to one phone, through the `adb` program."""

import itertools
import os
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from phi_qnn.errors import PhiQnnError, explained

# A stalled link must not hang a check for ever. Pushes and runs take as long as they take.
LIST_SECONDS = 30
SHELL_SECONDS = 600

_STATUS = "phi-qnn-status:"
_INSTALL = "Install Android's platform tools (on Debian, `apt install adb`) and put adb on PATH."
_RECONNECT = "Check the cable or network, and run the command again."
_STATE_REMEDIES = {
    "unauthorized": "Unlock it and accept the 'Allow USB debugging' question.",
    "offline": "Plug it in again, or run `adb reconnect offline`.",
    "no permissions": "Add a udev rule for it (on Debian, android-sdk-platform-tools-common).",
}


@dataclass(frozen=True)
class Phone:
    serial: str
    host: str | None = None

    @classmethod
    def find(cls, serial: str | None = None, host: str | None = None) -> Self:
        """The phone with this serial or $ANDROID_SERIAL, else the only one attached."""
        states = _attached(host)
        serial = (serial or os.environ.get("ANDROID_SERIAL", "")).strip()
        if not states:
            raise PhiQnnError(
                "No phone is attached. Plug one in and turn on USB debugging in its developer "
                "options, so that `adb devices` lists it."
            )
        names = ", ".join(states)
        if not serial and len(states) > 1:
            raise PhiQnnError(f"Several phones are attached: {names}. Choose one with --device.")
        serial = serial or names
        if serial not in states:
            raise PhiQnnError(f"No phone has the serial {serial!r}. Choose one of {names}.")
        if (state := states[serial]) != "device":
            remedy = _STATE_REMEDIES.get(state, "Wait until it has started Android.")
            raise PhiQnnError(f"The phone {serial} is not ready: adb says {state!r}. {remedy}")
        return cls(serial, host)

    def execute(self, script: str, timeout: int | None = None) -> tuple[int, str]:
        """Status and output of a script. A lost link can look like any status here."""
        return _adb(self.host, "-s", self.serial, "shell", script, timeout=timeout)

    def shell(self, script: str) -> str:
        """The output of a script that must succeed. The caller quotes what goes into it."""
        # Older adb clients exit 0 when the link drops, so the phone states the status itself.
        _, text = self.execute(f"( {script} ) 2>&1; echo {_STATUS}$?", SHELL_SECONDS)
        output, marker, status = text.rpartition(_STATUS)
        if not marker:
            said = f" ({_brief(text)})" if text.strip() else ""
            raise PhiQnnError(f"The link to the phone {self.serial} was lost{said}. {_RECONNECT}")
        if status.strip() != "0":
            raise PhiQnnError(
                f"A command failed on the phone {self.serial}: {_brief(output) or script}. "
                "Check that it is unlocked and has free storage, and run the command again."
            )
        return output.strip()

    def push(
        self, source: Path, target: str, each_second: Callable[[], object] = lambda: None
    ) -> None:
        arguments = ("-s", self.serial, "push", str(source.resolve()), target)
        self._check_copy(*_adb(self.host, *arguments, each_second=each_second))

    def pull(self, source: str, target: Path) -> None:
        self._check_copy(*_adb(self.host, "-s", self.serial, "pull", source, str(target.resolve())))

    def _check_copy(self, status: int, output: str) -> None:
        if status and "No space left" in output:
            raise PhiQnnError(f"The phone {self.serial} ran out of storage. Free some.")
        if status:
            # If the link is what failed, this says so.
            self.shell("true")
            raise PhiQnnError(f"adb could not copy a file: {_brief(output)}. {_RECONNECT}")


def adb_version() -> str:
    return " ".join(_adb(None, "version", timeout=LIST_SECONDS)[1].splitlines()[:2])


def _attached(host: str | None) -> dict[str, str]:
    """The state of each phone, by serial."""
    status, output = _adb(host, "devices", timeout=LIST_SECONDS)
    if status:
        raise PhiQnnError(
            f"adb cannot list phones: {_brief(output)}. Check that its server runs, "
            "and on another host that it was started with `adb -a`."
        )
    rows = (line.split("\t", 1) for line in output.splitlines() if "\t" in line)
    return {serial: state.partition("(")[0].partition(";")[0].strip() for serial, state in rows}


def _adb(
    host: str | None,
    *arguments: str,
    timeout: int | None = None,
    each_second: Callable[[], object] = lambda: None,
) -> tuple[int, str]:
    with explained("Cannot start adb", _INSTALL, OSError):
        process = subprocess.Popen(
            ["adb", *(["-H", host] if host else []), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    with process, ExitStack() as cleanup:
        cleanup.callback(process.kill)
        for _ in range(timeout) if timeout else itertools.count():
            with suppress(subprocess.TimeoutExpired):
                output, _errors = process.communicate(timeout=1)
                return process.returncode, output
            each_second()
    raise PhiQnnError(f"adb gave no answer in {timeout} seconds. {_RECONNECT}")


def _brief(output: str) -> str:
    return " ".join(output.split())[-300:].rstrip(".")
