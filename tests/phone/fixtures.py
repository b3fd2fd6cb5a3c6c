"""The fixtures of the device tests, which load this module as a plugin."""

import pytest
import tiny
from typer.testing import CliRunner

import phi_qnn
from phi_qnn.export.toolchain import qnn_release
from phone.android import Android, write_build_folder
from phone.runners import EmulatedRunner, Emulators
from phone.server import attach, detach, private_server


@pytest.fixture(scope="session")
def adb_server(tmp_path_factory):
    with private_server(tmp_path_factory.mktemp("adb")):
        yield


@pytest.fixture(scope="session")
def emulators(tmp_path_factory):
    with Emulators(tmp_path_factory.mktemp("programs")) as loaded:
        yield loaded


@pytest.fixture
def plug_in(adb_server, emulators, tmp_path_factory):
    """A function that attaches one more phone."""
    phones = []

    def plug_in(state="device"):
        phones.append(Android(tmp_path_factory.mktemp("phone"), EmulatedRunner(emulators), state))
        attach(phones[-1])
        return phones[-1]

    yield plug_in
    for phone in phones:
        detach(phone)
        phone.close()


@pytest.fixture
def phone(plug_in):
    return plug_in()


@pytest.fixture
def build_folder(tmp_path):
    return write_build_folder(tmp_path / "build-android", qnn_release())


@pytest.fixture
def on_phone(phone, emulators, build_folder):
    """A function that loads a bundle on the attached phone."""

    def on_phone(bundle):
        emulators.folders.add(bundle)
        return phi_qnn.load(bundle, on="device", build_folder=build_folder)

    return on_phone


@pytest.fixture(scope="session")
def longrope_kv_bundle(tmp_path_factory):
    """Two programs of one graph each, which change places after 16 tokens."""
    folder = tmp_path_factory.mktemp("longrope")
    tiny.write_checkpoint(folder / "checkpoint", num_hidden_layers=1, **tiny.longrope())
    settings = {"model_mode": "kv", "max_seq_len": 32, "calib_tokens": 256}
    return phi_qnn.export_model(folder / "checkpoint", folder / "bundle", **settings).folder


@pytest.fixture
def command():
    """A function that runs `phi-qnn` in this process, where a PhiQnnError stays an exception."""
    from phi_qnn.cli.main import app

    def command(*words, input=None):
        return CliRunner().invoke(app, list(map(str, words)), input, catch_exceptions=False)

    return command
