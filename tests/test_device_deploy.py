"""`deploy` with the command lines of ExecuTorch's script."""

import json
import shlex

import pytest
import tiny

import phi_qnn
from phi_qnn import PhiQnnError

pytest_plugins = ["phone.fixtures"]

PROMPT = "I would like to learn python, could you teach me with a simple example?"
LINE = (
    f'deploy -b build-android -s $DEVICE -m SM8750 --prompt "{PROMPT}" --temperature 0 '
    "--model_mode hybrid --prefill_ar_len 32 --max_seq_len 128 --ptq 16a8w "
    "--decoder_model phi_4_mini --num_sharding 4"
)


@pytest.fixture(autouse=True)
def in_a_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_executorchs_line_answers_and_then_pushes_no_model(
    phone, build_folder, emulators, command, tmp_path
):
    # A checkpoint folder wins over the preset of the same name.
    tiny.write_checkpoint(tmp_path / "phi_4_mini", num_hidden_layers=4)
    emulators.folders.add(artifact := tmp_path / "llama_qnn")
    words = shlex.split(LINE.replace("$DEVICE", phone.serial))
    first = command(*words)
    expected = emulators.model(artifact).generate(PROMPT).text
    assert first.stdout_bytes.decode() == f"{expected}\n"
    assert all(figure in first.stderr for figure in ("first token", "prefill", "decode", "KL"))
    assert len(phi_qnn.Bundle.open(artifact).manifest.program.shards) == 4
    assert "model.pte.part" in phone.pushed
    phone.pushed.clear()
    assert command(*words).stdout == first.stdout
    assert phone.pushed == ["prompt"]


def test_a_ready_bundle_holds_a_conversation(phone, build_folder, emulators, command, bundle):
    words = ["deploy", "--pre_gen_pte", bundle, "--temperature", 0, "--system_prompt", "S"]
    words += ["--host", "127.0.0.1", "--device", phone.serial, "--soc_model", "sm8750"]
    expected = emulators.model(bundle).generate("-1", system_prompt="S").text
    result = command(*words, "--build_folder", build_folder, "--prompt", "-1")
    assert result.stdout_bytes.decode() == f"{expected}\n"
    phone.pushed.clear()
    (build_folder / "libQnnHtp.so").write_text("changed")
    # The first answer fills the context, so the second turn can only be refused.
    with pytest.raises(PhiQnnError, match="too long"):
        command(*words, "-b", build_folder, "--skip_push", "--prompt", "-1", "and then?")
    assert phone.pushed == ["prompt"]


def test_compile_only_needs_no_phone_and_reads_every_sample(
    adb_server, command, checkpoint, tmp_path
):
    for name, encoding in (("a.json", "utf-8-sig"), ("b.json", "utf-16")):
        samples = [{"messages": [{"role": "user", "content": "0123456789" * 6 + "ab"}]}]
        (tmp_path / name).write_text(json.dumps(samples), encoding=encoding)
    words = ["deploy", "--compile_only", "--decoder_model", checkpoint, "--artifact", "out"]
    command(*words, "--calib_samples", "a.json", "b.json", "--max_seq_len=64", "-m", "SM8650")
    manifest = phi_qnn.Bundle.open("out").manifest
    assert (manifest.program.soc, manifest.weights.calibration_tokens) == ("SM8650", 128)


def test_the_phone_is_checked_before_the_export(phone, build_folder, command, checkpoint, tmp_path):
    with pytest.raises(PhiQnnError, match="Wrong chip"):
        command("deploy", "--decoder_model", checkpoint, "-m", "SM8550", "--prompt", "a")
    assert not (tmp_path / "llama_qnn").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--prompt a --use_attention_sink 4,32", "support --use_attention_sink"),
        ("--prompt a -E 4,32 --max_context_len=9", "support -E, --max_context_len"),
        ("--prompt a --max_seq_len 128", "--max_seq_len 64, not 128"),
        ("--prompt a --ptq 16a4w", "--ptq 16a8w, not 16a4w"),
        ("--compile_only", "Drop one"),
        ("", "Give a --prompt"),
        ("phi_4_mini --prompt a", "follows no flag"),
    ],
)
def test_what_deploy_cannot_honour_is_refused_by_name(adb_server, command, bundle, words, message):
    with pytest.raises(PhiQnnError, match=message):
        command("deploy", "--pre_gen_pte", bundle, *words.split())
