"""The commands `quantize`, `export`, `run` and `chat`, as a user meets them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import phi_qnn

PROGRAM = Path(sys.executable).with_name("phi-qnn")
SHAPE = ["--prefill-ar-len", 8, "--max-seq-len", 64, "--calib-tokens", 256]


@pytest.fixture(scope="module")
def model(bundle):
    return phi_qnn.load(bundle)


@pytest.fixture(autouse=True)
def in_a_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_program(*words, **variables):
    environment = os.environ | variables
    return subprocess.run([PROGRAM, *words], env=environment, capture_output=True, text=True)


def assert_one_paragraph(error, words):
    assert error.startswith("Error: ")
    assert words in error
    assert "\n" not in error


def test_help_imports_nothing_heavy():
    result = run_program("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert all(command in result.stdout for command in ("plan", "quantize", "export", "run"))
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "executorch", "numpy"}


def test_the_program_prints_an_error_and_nothing_else(checkpoint):
    result = run_program("export", checkpoint, "-o", "out", "--soc", "SM1")
    assert (result.returncode, result.stdout) == (1, "")
    assert_one_paragraph(result.stderr.strip(), "Unknown chip 'SM1'")


BAD_EXPORTS = [
    (["--ptq", "8a8w"], "Choose one of 16a4w"),
    (["--model-mode", "turbo"], "'hybrid', 'kv' or 'lookahead'"),
    (["--prefill-ar-len", 128], "no room for a prompt"),
    (["--prefill-ar-len", 0], "Impossible shape"),
    (["--max-seq-len", 10**9], "131072"),
    (["--max-seq-len", 513], "512 positions"),
    (["--lookahead", 3, 2, 2], "lookahead mode"),
    (["--model-mode", "lookahead", "--lookahead", 1, 2, 2], "Impossible --lookahead"),
    (["--num-sharding", 3], "from 1 to 2"),
    (["--jobs", 0], "Use 1 or more"),
    (["--calib", "absent.txt"], "absent.txt"),
    (["--calib-tokens", 0], "--calib-tokens"),
    (["--size-budget", "large"], "2.5GB"),
    (["--size-budget", "1kB"], "Raise the budget"),
]


@pytest.mark.parametrize(("options", "words"), BAD_EXPORTS, ids=lambda value: str(value)[:40])
def test_a_bad_export_gets_one_paragraph_and_leaves_nothing(cli, checkpoint, options, words):
    outcome = cli("export", checkpoint, "-o", "out", *options)
    assert_one_paragraph(outcome.error, words)
    assert not outcome.stdout
    assert not list(Path().iterdir())


def test_an_unknown_model_gets_the_presets(cli):
    assert_one_paragraph(cli("export", "phi_9", "-o", "out").error, "phi_4_mini")


BAD_RUNS = [
    ([], "--prompt"),
    (["--prompt", "word " * 20], "larger --max-seq-len"),
    (["--prompt", "Hi", "--on", "gpu"], "simulator, emulator or device"),
    (["--prompt", "Hi", "--max-new-tokens", 0], "at least 1"),
    (["--prompt", "Hi", "--temperature", -1], "temperature"),
]


@pytest.mark.parametrize(("options", "words"), BAD_RUNS, ids=lambda value: str(value)[:40])
def test_a_bad_run_gets_one_paragraph(cli, bundle, options, words):
    outcome = cli("run", bundle, *options)
    assert_one_paragraph(outcome.error, words)
    assert not outcome.stdout


def test_a_checkpoint_is_not_taken_for_a_bundle(cli, checkpoint):
    assert_one_paragraph(cli("run", checkpoint, "--prompt", "Hi").error, "phi-qnn export")


def test_a_quantized_bundle_runs_after_a_move_and_without_its_checkpoint(cli, checkpoint):
    shutil.copytree(checkpoint, "model")
    outcome = cli("quantize", "model", "-o", "first", *SHAPE)
    score = phi_qnn.Bundle.open("first").manifest.weights.held_out
    assert f"KL {score.kl:.4f}" in outcome.stdout
    expected = phi_qnn.load("first").generate("Hi", 5).text
    shutil.rmtree("model")
    Path("first").rename("moved here")
    assert (
        cli("run", "moved here", "--prompt", "Hi", "--max-new-tokens", 5).stdout == f"{expected}\n"
    )


def test_run_prints_json(cli, bundle, model):
    options = ["--prompt", "Hi", "--system-prompt", "Be brief", "--max-new-tokens", 6, "--json"]
    printed = json.loads(cli("run", bundle, *options).stdout)
    expected = model.generate("Hi", 6, system_prompt="Be brief")
    assert (printed["text"], printed["token_ids"]) == (expected.text, expected.token_ids)
    assert printed["prompt_tokens"] == len("HiBe brief") + 5
    assert printed["passes"] == len(expected.token_ids) - 1


def test_chat_remembers_turns_until_a_reset_and_survives_a_full_context(cli, bundle, model):
    typed = ["Hi", "", "More", "word " * 20, "/reset", "More"]
    outcome = cli("chat", bundle, "--max-new-tokens", 4, typed="\n".join(typed))
    first, alone = (model.generate(text, 4).text for text in ("Hi", "More"))
    turns = [("user", "Hi"), ("assistant", first), ("user", "More")]
    second = model.generate([{"role": role, "content": text} for role, text in turns], 4).text
    assert second != alone
    assert outcome.stdout == f"{first}\n{second}\n{alone}\n"
    assert "context is full" in outcome.stderr
    assert not outcome.error


def test_a_tilde_that_names_no_home_is_part_of_the_folders_name(cli, bundle):
    assert not cli("quantize", bundle, "-o", "~bundle").error
    assert not cli("run", "~bundle", "--prompt", "Hi", "--max-new-tokens", 1).error
    assert Path("~bundle/manifest.json").is_file()
