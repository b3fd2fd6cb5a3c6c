"""An export that is stopped, in any way at any stage, loses nothing and goes on where it was."""

import itertools
import os
import shutil
import signal

import faults
import psutil
import pytest
from faults import Before, Run, WhileWorking
from phone.server import wait_until

import phi_qnn

OPTIONS = ["--prefill-ar-len", 8, "--max-seq-len", 64, "--calib-tokens", 128, "--ptq", "16a4w"]
COMPILING = ["--num-sharding", 2, "--jobs", 1]

# For each stage in turn: a moment in it, and the files that are finished by then.
STAGES = {
    "quantizing": (Before("os.rename", "state.partial", skip=1), "weights/embedding.safetensors"),
    "compiling": (WhileWorking("shard-1.log"), "weights/*.safetensors"),
    "assembling": (Before("open", "shards/*/1.json"), "shards/*/*.bin"),
    "committing": (Before("open", "work/*/manifest.json"), "shards/*/*.bin"),
}
OUTCOMES = {
    faults.kill: (-signal.SIGKILL, ""),
    faults.ctrl_c: (130, "goes on where it was"),
    faults.fill_disk: (1, "free disk space"),
    faults.kill_workers: (1, "lack of memory"),
    faults.crash_workers: (1, "it crashed"),
}
# With every shard done, the only worker is one that starts for the assembling.
MOMENTS = STAGES | {"assembling again": (WhileWorking("assemble.log"), "shards/*/*.bin")}
SERIES = {
    "kill": [(stage, faults.kill) for stage in STAGES],
    "Ctrl-C": [(stage, faults.ctrl_c) for stage in STAGES],
    "full disk": [(stage, faults.fill_disk) for stage in STAGES],
    "workers": [
        ("compiling", faults.kill_workers),
        ("compiling", faults.crash_workers),
        ("assembling", faults.kill_workers),
        ("assembling again", faults.crash_workers),
    ],
}


def answer(folder):
    return phi_qnn.load(folder).generate("Hi", 6).token_ids


def weights(folder):
    return {path.name: path.read_bytes() for path in (folder / "weights").iterdir()}


def write_times(output, *patterns):
    files = (file for pattern in patterns for file in output.glob(f".phi-qnn/work/*/{pattern}"))
    return {file: file.stat().st_mtime_ns for file in files}


@pytest.fixture(scope="module")
def unbroken(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert Run(["quantize", checkpoint, "-o", folder, *OPTIONS]).finish()[0] == 0
    return folder


@pytest.fixture
def output(bundle, tmp_path):
    """A folder with an earlier bundle, of another recipe."""
    return shutil.copytree(bundle, tmp_path / "out", ignore=shutil.ignore_patterns(".phi-qnn"))


@pytest.mark.parametrize("series", SERIES.values(), ids=SERIES)
def test_a_fault_at_each_stage_in_turn(checkpoint, bundle, unbroken, output, series):
    command = ["export", checkpoint, "-o", output, *OPTIONS, *COMPILING]
    old_answer, finished = answer(bundle), {}
    for stage, fault in series:
        (moment, pattern), (expected_status, words) = MOMENTS[stage], OUTCOMES[fault]
        status, message = Run(command, moment, fault).finish()
        assert status == expected_status, (stage, message)
        assert words in message, stage
        assert "same command again" in message or fault is faults.kill
        assert answer(output) == old_answer
        assert phi_qnn.Bundle.open(output).programs()
        assert {file: file.stat().st_mtime_ns for file in finished} == finished, stage
        assert write_times(output, pattern), stage
        if stage == "compiling":  # shard 0 is kept, and shard 1's worker was not left to finish
            blobs = write_times(output, "shards/*/*.bin")
            assert [blob.name for blob in blobs if blob.stat().st_size] == ["0.bin"]
        finished |= write_times(output, pattern, "shards/*/0.bin")
    assert Run(command).finish()[0] == 0
    assert weights(output) == weights(unbroken) != weights(bundle)
    assert phi_qnn.Bundle.open(output).programs()
    for file, written in finished.items():
        if file.parent.name == "weights":
            assert (output / "weights" / file.name).stat().st_mtime_ns == written
    assert not [path for path in output.glob(".phi-qnn/work/**/*") if path.is_file()]


def test_a_kill_between_any_two_renames_leaves_one_bundle_or_the_other(bundle, unbroken, tmp_path):
    answers = []
    for moment in (Before("os.rename", "*", skip) for skip in itertools.count()):
        output = shutil.copytree(
            bundle, tmp_path / str(moment.skip), ignore=shutil.ignore_patterns(".phi-qnn")
        )
        run = Run(["quantize", unbroken, "-o", output], moment, faults.kill)
        status, _ = run.finish()
        answers.append(answer(output))
        assert weights(output) == weights(unbroken if moment.skip else bundle)
        assert (output / "model.pte").exists() == (moment.skip == 0)
        if status == 0:
            break
        assert status == -signal.SIGKILL
    renames = len(phi_qnn.Bundle.open(unbroken).manifest.files) + 2
    assert answers == [answer(bundle)] + [answer(unbroken)] * renames


@pytest.mark.parametrize("fault", [faults.kill, faults.ctrl_c, faults.terminate])
def test_a_first_export_stopped_within_its_commit_ends_whole(checkpoint, unbroken, tmp_path, fault):
    command = ["quantize", checkpoint, "-o", tmp_path, *OPTIONS]
    assert Run(command, Before("os.rename", "ready/weights/*", skip=2), fault).finish()[0] != 0
    assert Run(command).finish()[0] == 0
    assert weights(tmp_path) == weights(unbroken)


def test_a_worker_that_is_still_starting_does_not_finish_after_a_kill(unbroken, tmp_path):
    run = Run(["export", unbroken, "-o", tmp_path], WhileWorking("shard-0.log", 0.01), faults.kill)
    assert run.finish()[0] == -signal.SIGKILL
    assert not write_times(tmp_path, "shards/*/*")


def test_two_exports_to_one_folder_do_not_mix(cli, checkpoint, bundle, unbroken, output):
    command = ["quantize", checkpoint, "-o", output]
    first = Run([*command, *OPTIONS], STAGES["quantizing"][0], faults.pause)
    try:
        wait_until(lambda: psutil.Process(first.process.pid).status() == psutil.STATUS_STOPPED)
        assert "Another export is writing" in cli(*command, "--calib-tokens", 64).error
        assert answer(output) == answer(bundle)
    finally:
        os.kill(first.process.pid, signal.SIGCONT)
    assert first.finish()[0] == 0
    assert weights(output) == weights(unbroken)


def test_stopped_work_on_other_input_is_not_resumed(checkpoint, unbroken, tmp_path):
    command = ["quantize", checkpoint, "-o", tmp_path, *OPTIONS]
    Run([*command, "--ptq", "16a8w"], STAGES["committing"][0], faults.kill).finish()
    assert write_times(tmp_path, "weights/*")
    assert Run(command).finish()[0] == 0
    assert weights(tmp_path) == weights(unbroken)
    assert not write_times(tmp_path, "*")
