"""Runs the program in a process of its own, and brings a real fault upon it at a chosen moment."""

import io
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from phi_qnn.cli.main import main

# Forks of one warm process spare each run the seconds of importing.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["phi_qnn.exporting", "transformers.models.auto.tokenization_auto"]
)
_MARK = "PHI_QNN_TEST_RUN"


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def ctrl_c():
    """A terminal signals the whole group."""
    os.killpg(0, signal.SIGINT)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def kill_workers():
    for worker in psutil.Process().children():
        worker.kill()


def crash_workers():
    for worker in psutil.Process().children():
        worker.send_signal(signal.SIGSEGV)


def fill_disk():
    for process in [psutil.Process(), *psutil.Process().children()]:
        process.rlimit(resource.RLIMIT_FSIZE, (0, 0))


def pause():
    os.kill(os.getpid(), signal.SIGSTOP)


class Before(NamedTuple):
    """Just before the program opens or renames, as Python's audit events name it, such a path."""

    event: str
    pattern: str
    skip: int = 0

    def arm(self, fault):
        seen = []

        def hook(event, arguments):
            if event == self.event and Path(str(arguments[0])).match(self.pattern):
                seen.append(event)
                if len(seen) == self.skip + 1:
                    fault()

        sys.addaudithook(hook)


class WhileWorking(NamedTuple):
    """When the worker that writes this log has been given its job and has used this much CPU."""

    log: str
    seconds: float = 0.1

    def arm(self, fault):
        def watch():
            while not self._reached():
                time.sleep(0.005)
            fault()

        threading.Thread(target=watch, daemon=True).start()

    def _reached(self):
        with suppress(psutil.Error, OSError):
            return any(
                Path(f"/proc/{worker.pid}/fd/1").readlink().name == self.log
                and worker.cpu_times().user >= self.seconds
                for worker in psutil.Process().children()
            )


class Run:
    def __init__(self, words, moment=None, fault=None):
        self._said, theirs = _PROCESSES.Pipe(duplex=False)
        with theirs:
            self.process = _PROCESSES.Process(
                target=_run, args=(list(map(str, words)), moment, fault, theirs), daemon=True
            )
            self.process.start()

    def finish(self):
        """The exit status, and what went to standard error. Fails if a worker is left."""
        try:
            assert self._said.poll(300), "the program hangs"
            with suppress(EOFError):
                return self._said.recv()
            self.process.join()
            return self.process.exitcode, ""
        finally:
            self.process.kill()
            self.process.join()
            self._assert_no_workers()

    def _assert_no_workers(self):
        for _ in range(500):
            left = [
                process
                for process in psutil.process_iter(["environ"])
                if (process.info["environ"] or {}).get(_MARK) == str(self.process.pid)
            ]
            if not left:
                return
            time.sleep(0.02)
        raise AssertionError(f"stray processes: {left}")


def _run(words, moment, fault, said):
    os.setsid()
    os.environ[_MARK] = str(os.getpid())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    sys.argv, sys.stdout, sys.stderr = ["phi-qnn", *words], io.StringIO(), io.StringIO()
    if moment:
        moment.arm(fault)
    try:
        main()
    except SystemExit as stop:
        status, message = (1, stop.code) if isinstance(stop.code, str) else (stop.code or 0, "")
        said.send((status, sys.stderr.getvalue() + message))
    except BaseException as error:
        said.send(("traceback", repr(error)))
