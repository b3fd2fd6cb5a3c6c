"""The device back end, through the real adb client and server, against the emulator."""

import json
import os
import shutil
import time
from contextlib import contextmanager

import numpy as np
import pytest
import tiny
import torch
from phone.android import FOLDER
from phone.runners import FLAGS
from phone.server import attach, wait_until
from pytorch_tokenizers import CppHFTokenizer

import phi_qnn
from phi_qnn import PhiQnnError
from phi_qnn.runner.device.model import DeviceModel
from phi_qnn.runner.device.stock_runner import code_temperature

pytest_plugins = ["phone.fixtures"]

PROMPT = tiny.token_ids(11)


def test_tokens_and_logits_are_the_emulators(bundle, on_phone, emulators, phone):
    model, reference = on_phone(bundle), emulators.model(bundle)
    result, expected = model.generate(PROMPT, 6), reference.generate(PROMPT, 6)
    assert (result.token_ids, result.text) == (expected.token_ids, expected.text)
    assert result.passes == expected.passes
    assert result.timing.prefill_seconds > 0 and result.timing.decode_seconds > 0
    torch.testing.assert_close(model.logits(PROMPT), reference.logits(PROMPT))
    assert all(name.startswith(f"{FOLDER}/") and "/runs/" not in name for name in phone.files())


def test_the_whole_context_is_used_and_no_more(bundle, on_phone):
    model = on_phone(bundle)
    result = model.generate(tiny.token_ids(56))
    assert (len(result.token_ids), result.finish_reason) == (8, "context")
    with pytest.raises(PhiQnnError, match="at most 63 tokens"):
        model.logits(tiny.token_ids(64))


@pytest.mark.parametrize("place", [0, 3])
def test_a_stop_id_that_the_runner_misses_still_ends_the_answer(bundle, on_phone, place):
    model = on_phone(bundle)
    tokens = model.generate(PROMPT, 6).token_ids
    model.tokenizer.stop_ids |= {tokens[place]}
    result = model.generate(PROMPT, 6)
    assert result.token_ids == tokens[: tokens.index(tokens[place]) + 1]
    assert (result.finish_reason, result.passes) == ("stop", len(result.token_ids) - 1)


def test_the_temperature_flag_gives_the_distribution_of_real_logits(bundle, on_phone, phone):
    model = on_phone(bundle)
    model.generate(PROMPT, 1, temperature=0.7)
    flag = FLAGS.parse_args(phone.runs[-1]).temperature
    logits, encoding = model.logits(PROMPT)[-1], phi_qnn.Bundle.open(bundle).manifest.program.logits
    codes = (logits / encoding.scale + encoding.zero_point).round()
    torch.testing.assert_close((codes / flag).softmax(0), (logits / 0.7).softmax(0))
    assert code_temperature(1e-40, encoding.scale) == 0
    assert np.isfinite(np.float32(code_temperature(1e300, encoding.scale)))


def test_longrope_starts_again_on_the_long_program(longrope_kv_bundle, on_phone, emulators, phone):
    model, reference = on_phone(longrope_kv_bundle), emulators.model(longrope_kv_bundle)
    assert model.generate(PROMPT, 6).token_ids == reference.generate(PROMPT, 6).token_ids
    assert f"{FOLDER}/model-long.pte" not in phone.files()
    result, expected = model.generate(PROMPT, 14), reference.generate(PROMPT, 14)
    assert (result.token_ids, result.passes) == (expected.token_ids, expected.passes)
    assert FLAGS.parse_args(phone.runs[-1]).model_path == "model-long.pte"
    for length in (16, 17):
        ids = tiny.token_ids(length)
        torch.testing.assert_close(model.logits(ids), reference.logits(ids))


def test_two_open_models_do_not_run_each_others_program(
    bundle, longrope_kv_bundle, on_phone, phone
):
    first, second = on_phone(bundle), on_phone(longrope_kv_bundle)
    expected = first.generate(PROMPT, 3).token_ids
    second.generate(tiny.token_ids(20), 1)
    second.generate(PROMPT, 1)
    assert first.generate(PROMPT, 3).token_ids == expected
    assert f"{FOLDER}/model-long.pte" not in phone.files()


def test_only_files_that_differ_are_pushed(bundle, on_phone, phone):
    expected = on_phone(bundle).generate(PROMPT, 2).token_ids
    assert {"model.pte.part", "qnn_llama_runner.part", "libQnnHtpV79Skel.so.part"} < {*phone.pushed}
    phone.pushed.clear()
    # The runner and the libraries are on the phone now, so no build folder is needed.
    assert phi_qnn.load(bundle, on="device").generate(PROMPT, 2).token_ids == expected
    assert phone.pushed == ["prompt"]
    program = phone.path(f"{FOLDER}/model.pte")
    program.write_bytes(program.read_bytes()[::-1])
    with pytest.raises(PhiQnnError, match="without --skip_push"):
        DeviceModel(phi_qnn.Bundle.open(bundle), skip_push=True).generate(PROMPT, 2)
    assert on_phone(bundle).generate(PROMPT, 2).token_ids == expected
    assert phone.pushed == ["prompt", "model.pte.part", "prompt"]


def test_only_old_run_folders_are_cleared_away(bundle, on_phone, phone):
    runs = phone.path(f"{FOLDER}/runs")
    for name, hours in (("in-use", 1), ("left-over", 25)):
        (runs / name).mkdir(parents=True)
        os.utime(runs / name, (0, time.time() - hours * 3600))
    on_phone(bundle).generate(PROMPT, 1)
    assert [path.name for path in runs.iterdir()] == ["in-use"]


def plug_in_again(phone):
    phone.state = "device"
    attach(phone)


def test_a_link_that_drops_during_a_push_leaves_no_model(bundle, on_phone, phone, emulators):
    chunks = []

    def drop_in_the_model(name, data):
        chunks.append(name)
        if chunks.count("model.pte.part") == 2:
            phone.drop_link()
            raise ConnectionError
        return data

    phone.on_data = drop_in_the_model
    with pytest.raises(PhiQnnError, match=r"link to the phone .* was lost"):
        on_phone(bundle).generate(PROMPT, 2)
    assert f"{FOLDER}/model.pte" not in phone.files()
    assert phone.path(f"{FOLDER}/model.pte.part").stat().st_size > 0
    plug_in_again(phone)
    expected = emulators.model(bundle).generate(PROMPT, 2).token_ids
    assert on_phone(bundle).generate(PROMPT, 2).token_ids == expected
    assert f"{FOLDER}/model.pte.part" not in phone.files()


def test_a_slow_push_shows_how_much_has_arrived(bundle, on_phone, phone, monkeypatch):
    steps = {}

    @contextmanager
    def progress(description, total):
        yield steps.setdefault(description, []).append

    def stall_in_the_model(name, data):
        if name == "model.pte.part" and phone.path(f"{FOLDER}/{name}").stat().st_size:
            wait_until(lambda: any(steps["Pushing model.pte"]))
        return data

    monkeypatch.setattr("phi_qnn.runner.device.folder.progress", progress)
    phone.on_data = stall_in_the_model
    on_phone(bundle).generate(PROMPT, 1)
    shown = steps["Pushing model.pte"]
    assert 0 < max(shown) < sum(shown) == (bundle / "model.pte").stat().st_size


def test_a_file_damaged_on_the_way_is_not_kept(bundle, on_phone, phone):
    phone.on_data = lambda name, data: data[::-1] if name == "model.pte.part" else data
    with pytest.raises(PhiQnnError, match="damaged"):
        on_phone(bundle).generate(PROMPT, 2)
    assert not any("model.pte" in name for name in phone.files())


def test_a_link_that_drops_during_a_run_is_no_answer(bundle, on_phone, phone):
    model, runner = on_phone(bundle), phone.runner
    expected = model.generate(PROMPT, 2).token_ids

    def drop_at_the_end(*call):
        result = runner(*call)
        phone.drop_link()
        return result

    phone.runner = drop_at_the_end
    with pytest.raises(PhiQnnError, match=r"link to the phone .* was lost"):
        model.generate(PROMPT, 2)
    phone.runner = runner
    plug_in_again(phone)
    assert model.generate(PROMPT, 2).token_ids == expected


@pytest.mark.parametrize(
    "prompt", ["it's \"so\" '\\", "$(mkdir x) `mkdir x`; mkdir x", "a\nb\r\n%s", "--😀 👩‍💻"]
)
def test_prompts_stay_text(bundle, phone, build_folder, emulators, command, prompt):
    expected = emulators.model(bundle).generate(prompt, 3, system_prompt="'$x")
    words = ["run", bundle, "--on", "device", "-b", build_folder, "--max-new-tokens", 3, "--json"]
    result = json.loads(command(*words, "--prompt", prompt, "--system-prompt", "'$x").stdout)
    assert result["token_ids"] == expected.token_ids
    assert result["prompt_tokens"] == len(prompt.encode()) + 8
    assert not any(prompt in script for script in phone.scripts)


@pytest.mark.parametrize(
    ("status", "log", "advice"),
    [
        (0, "Can't create context from binary. Error 5000.", "older than the compiler"),
        (134, "Can't create context from binary. Error 5005.", "compiled for SM8750"),
        (134, "Can't create context from binary. Error 1002.", "larger --num-sharding"),
        (134, "Failed to load skel, error: 1008\nerror=14001", "different releases"),
        (134, "Failed to create device_handle for Backend ID 6, error=14001", "Skel"),
        (1, 'CANNOT LINK EXECUTABLE "./qnn_llama_runner"', "library is missing"),
        (1, "ERROR: unknown command line flag 'tokenized_prompt'", "too old"),
        (137, "", "out of memory"),
        (0, "qnn_graph_execute failed. Error 1003\nPyTorchObserver {}", "middle of the run"),
        (0, "RSS 5000 MiB", "phi-qnn doctor"),
    ],
)
def test_a_failed_run_gives_advice_and_the_log(bundle, on_phone, phone, status, log, advice):
    phone.runner, phone.logcat = lambda *_: (status, log), "a line from logcat"
    with pytest.raises(PhiQnnError, match=advice) as failure:
        on_phone(bundle).generate(PROMPT, 2)
    assert all(line in str(failure.value) for line in [*log.splitlines(), phone.logcat])


def test_chat_and_compare_work_on_the_phone(bundle, phone, build_folder, emulators, command):
    reference, options = emulators.model(bundle), [bundle, "--on", "device", "-b", build_folder]
    messages = []
    for turn in ("Hi", "More"):
        messages.append({"role": "user", "content": turn})
        messages.append({"role": "assistant", "content": reference.generate(messages, 3).text})
    chat = command("chat", *options, "--max-new-tokens", 3, input=f"Hi\nMore\n{'x' * 50}\n")
    assert chat.stdout_bytes.decode() == "".join(f"{m['content']}\n" for m in messages[1::2])
    assert "On the phone: first token" in chat.stderr and "context is full" in chat.stderr
    report = json.loads(command("compare", *options, "--text-tokens", 32, "--json").stdout)
    assert 0 < report["kl"] < 0.05
    assert any("--dump_logits_path" in run for run in phone.runs)


def test_stage_writes_the_program_and_a_tokenizer_for_cpp(bundle, command, tmp_path):
    listed = command("stage", bundle, "-o", tmp_path / "a b").stdout.splitlines()
    assert listed == sorted(str(path) for path in tmp_path.rglob("[!.]*") if path.is_file())
    assert (tmp_path / "a b/model.pte").read_bytes() == (bundle / "model.pte").read_bytes()
    tokenizer = CppHFTokenizer()
    tokenizer.load(str(tmp_path / "a b/tokenizer"))
    assert tokenizer.eos_tok() == tiny.END_OF_TEXT
    expected = phi_qnn.load(bundle).encode("Hi there")
    assert tokenizer.encode("<|user|>Hi there<|end|><|assistant|>", 0, 0) == expected


def test_stage_replaces_only_what_it_wrote(bundle, command, tmp_path):
    first = command("stage", bundle, "-o", tmp_path / "twice").stdout
    assert command("stage", bundle, "-o", tmp_path / "twice").stdout == first
    (tmp_path / "model.pte").write_text("mine")
    with pytest.raises(PhiQnnError, match="in the way"):
        command("stage", bundle, "-o", tmp_path)
    assert (tmp_path / "model.pte").read_text() == "mine"


def test_stage_never_writes_over_the_original_tokenizer(bundle, command, tmp_path):
    own = shutil.copytree(bundle, tmp_path / "bundle")
    with pytest.raises(PhiQnnError, match="another folder"):
        command("stage", own, "-o", own)
    assert phi_qnn.Bundle.open(own).tokenizer_folder()
