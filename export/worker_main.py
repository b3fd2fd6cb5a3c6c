"""The child's side of `Worker`: calls each function that it is sent."""

import fcntl
import importlib.util
import os
import pkgutil
import select
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path


def log_to(log: Path) -> None:
    log.unlink(missing_ok=True)
    with log.open("wb") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())


def _die_with_parent() -> None:
    """The parent holds our standard input open and never writes to it. When it is gone, however
    it went, the kernel signals us, also in the middle of native code."""
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:  # it went while we were starting
        sys.exit()


def _skip_exir_start_up() -> None:
    """That package's __init__ spends seconds loading graph passes, and we need its schema only."""
    if spec := importlib.util.find_spec("executorch.exir"):
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def _serve(connection: Connection) -> None:
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((False, pkgutil.resolve_name(function)(*arguments)))
        except Exception as error:
            with suppress(OSError):  # the log is on a full disk
                traceback.print_exc()
            connection.send((True, error))


if __name__ == "__main__":
    _die_with_parent()
    _skip_exir_start_up()
    _serve(Connection(int(sys.argv[1])))
