"""A child process with Qualcomm's libraries, whose chatter goes to a log and whose crash is ours
to explain."""

import multiprocessing
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

from phi_qnn.errors import PhiQnnError
from phi_qnn.export.toolchain import worker_environment

# The compiler can log an error and still hand back a binary, so any such line is a failure.
_ERROR_LINE = re.compile(r"^.*(?:\[ERROR\]|<E>|:ERROR:).*$", re.MULTILINE)


class Worker:
    def __init__(self, purpose: str, log: Path, remedy: str) -> None:
        self.purpose, self.log, self.remedy = purpose, log, remedy
        self._connection, theirs = multiprocessing.Pipe()
        log.unlink(missing_ok=True)  # another run of this bundle may still be writing to it
        with theirs, log.open("wb") as output:
            self._logged = log.open(errors="replace")
            self._process = subprocess.Popen(
                # -P: modules in the user's working folder must not shadow ours.
                [sys.executable, "-P", "-m", "phi_qnn.export.worker_main", str(theirs.fileno())],
                env=worker_environment(),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent to handle
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: str, *arguments: Any) -> Any:
        """`function` is given as "module:name", so that only the child has to import it."""
        if self._logged.closed:
            raise PhiQnnError(f"{self.purpose} was closed or interrupted. Load the model again.")
        try:
            self._connection.send((function, arguments))
            failed, result = self._connection.recv()
        except (EOFError, ConnectionError):
            killed = self._process.wait() == -signal.SIGKILL
            cause = "it was killed, most likely for lack of memory" if killed else "it crashed"
            raise self._failure(cause) from None
        except KeyboardInterrupt:
            self.close()  # or the next call would get this one's answer
            raise
        if failed and isinstance(result, OSError | PhiQnnError):
            raise result
        logged = _ERROR_LINE.search(self._logged.read())
        if logged or failed:
            raise self._failure(logged[0].strip() if logged else repr(result))
        return result

    def turn_to(self, purpose: str, log: Path) -> None:
        """Take up other work, with a log of its own."""
        self.call("phi_qnn.export.worker_main:log_to", log)
        self._logged.close()
        self.purpose, self.log, self._logged = purpose, log, log.open(errors="replace")

    def close(self) -> None:
        with self._process:
            self._process.kill()
        self._logged.close()

    def _failure(self, cause: str) -> PhiQnnError:
        return PhiQnnError(f"{self.purpose} failed: {cause}. Its log is {self.log}. {self.remedy}")
