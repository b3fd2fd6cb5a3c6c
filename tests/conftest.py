import io
import logging
import signal
from typing import NamedTuple

import pytest
import tiny
import torch
from hypothesis import HealthCheck, settings

import phi_qnn
from phi_qnn.cli.main import main

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# On tiny tensors, threads only wait for each other: many times over on a busy machine.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    tiny.write_checkpoint(folder, partial_rotary_factor=0.75)
    return folder


@pytest.fixture(scope="session")
def bundle(checkpoint, tmp_path_factory):
    """The folder of a tiny Phi-3 in two shards, with prefill 8 and context 64. Do not change it."""
    folder = tmp_path_factory.mktemp("exported") / "bundle"
    phi_qnn.export_model(checkpoint, folder, prefill_ar_len=8, max_seq_len=64, num_sharding=2)
    return folder


class Outcome(NamedTuple):
    error: object
    """What the program exits with: nothing, a status, or the message that Python prints."""
    stdout: str
    stderr: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the `phi-qnn` program in this process. An exception that it lets out fails the test."""
    handler = signal.getsignal(signal.SIGTERM)

    def run(*words, typed=""):
        monkeypatch.setattr("sys.argv", ["phi-qnn", *map(str, words)])
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    yield run
    signal.signal(signal.SIGTERM, handler)
    logging.captureWarnings(False)
    logging.disable(logging.NOTSET)
