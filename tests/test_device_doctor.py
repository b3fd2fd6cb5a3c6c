"""Each finding of `doctor`, and that it also stops a run before anything is pushed."""

import json
import shutil

import pytest
from phone.android import FOLDER, write_build_folder

import phi_qnn
from phi_qnn import PhiQnnError
from phi_qnn.export.toolchain import qnn_release

pytest_plugins = ["phone.fixtures"]


@pytest.fixture
def doctor(command, bundle):
    def doctor(*options, bundles=(bundle,)):
        result = command("doctor", *bundles, "--json", *options)
        findings = {finding.pop("subject"): finding for finding in json.loads(result.stdout)}
        assert result.exit_code == any(f["status"] == "failed" for f in findings.values())
        return findings

    return doctor


@pytest.fixture
def expect_failure(doctor, bundle, build_folder):
    def expect_failure(subject, words):
        findings = doctor("-b", build_folder)
        assert [name for name, f in findings.items() if f["status"] != "ok"] == [subject]
        assert words in findings[subject]["detail"]
        with pytest.raises(PhiQnnError) as failure:
            phi_qnn.load(bundle, on="device", build_folder=build_folder).generate([1], 1)
        assert str(failure.value) == findings[subject]["detail"]

    return expect_failure


def test_a_good_phone_passes_and_is_left_alone(phone, doctor, build_folder):
    phone.chip = "SM8750-AB"
    subjects = ["toolchain", "adb", "phone", "chip", "memory", "storage", "runner", "libraries"]
    for findings in (doctor("-b", build_folder), doctor("-b", build_folder, bundles=())):
        assert {name: f["status"] for name, f in findings.items()} == dict.fromkeys(subjects, "ok")
        assert qnn_release() in findings["libraries"]["detail"]
    assert not phone.path(FOLDER).exists()


def test_no_adb(expect_failure, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    expect_failure("adb", "platform tools")


@pytest.mark.parametrize(
    ("states", "words"),
    [
        ([], "No phone is attached"),
        (["device", "device"], "Several phones"),
        (["unauthorized"], "Allow USB debugging"),
        (["offline"], "'offline'"),
    ],
)
def test_no_phone_to_use(plug_in, expect_failure, states, words):
    for state in states:
        plug_in(state)
    expect_failure("phone", words)


def test_one_of_several_phones_is_chosen_by_serial(plug_in, doctor, monkeypatch):
    first, second = plug_in(), plug_in()
    assert second.serial in doctor("-s", second.serial, "--host", "127.0.0.1")["phone"]["detail"]
    assert "No phone has the serial" in doctor("-s", "other")["phone"]["detail"]
    monkeypatch.setenv("ANDROID_SERIAL", first.serial)
    assert first.serial in doctor()["phone"]["detail"]


@pytest.mark.parametrize(
    ("setting", "value", "subject", "words"),
    [
        ("chip", "SM8650", "chip", "Export it for SM8650"),
        ("chip", "Tensor G4", "chip", "no Snapdragon"),
        ("free_storage", 2**26, "storage", "too little storage"),
        ("free_memory", 2**28, "memory", "too little memory"),
    ],
)
def test_a_phone_that_does_not_fit(phone, expect_failure, setting, value, subject, words):
    setattr(phone, setting, value)
    expect_failure(subject, words)
    assert not phone.pushed


@pytest.mark.parametrize("chip", ["", "SM8735"])
def test_a_chip_that_cannot_be_checked_is_a_warning(phone, doctor, build_folder, chip):
    phone.chip = chip
    assert doctor("-b", build_folder)["chip"]["status"] == "warning"


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("qnn_llama_runner", "runner"),
        ("libqnn_executorch_backend.so", "runner"),
        ("libQnnHtpV79Skel.so", "libraries"),
    ],
)
def test_a_missing_file(phone, expect_failure, build_folder, name, subject):
    next(build_folder.rglob(name)).unlink()
    expect_failure(subject, name)


@pytest.mark.parametrize("where", ["host", "phone"])
@pytest.mark.parametrize("fault", ["old runner", "old libraries", "mixed libraries"])
def test_files_of_the_wrong_release(phone, expect_failure, build_folder, fault, where):
    release = "2.9.0" if fault == "old libraries" else qnn_release()
    write_build_folder(build_folder, release, "get_kv_io_bit_width" * (fault == "old runner"))
    if fault == "mixed libraries":
        (build_folder / "libQnnHtpV79Skel.so").write_text("\0v9.0.0.990101120000\0")
    if where == "phone":
        phone.path(FOLDER).mkdir()
        for file in [path for path in build_folder.rglob("*") if path.is_file()]:
            shutil.move(file, phone.path(FOLDER))
    age, subject = fault.split()
    expect_failure(subject, age if subject == "runner" else f"QNN {qnn_release()} or later")


def test_libraries_are_found_in_the_sdk(phone, doctor, build_folder, tmp_path, monkeypatch):
    for library in build_folder.glob("libQnn*"):
        place = "hexagon-v79/unsigned" if "Skel" in library.name else "aarch64-android"
        (tmp_path / "sdk/lib" / place).mkdir(parents=True, exist_ok=True)
        shutil.move(library, tmp_path / "sdk/lib" / place)
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path / "sdk"))
    assert doctor("-b", build_folder)["libraries"]["status"] == "ok"
