"""What an export keeps from a bundle, and what it plans for long contexts."""

import json

import pytest
import tiny
import torch

import phi_qnn
from phi_qnn.static_model.checkpoint import Checkpoint


def test_a_bundle_keeps_its_chip_and_shards_and_is_not_rebuilt_for_nothing(bundle, tmp_path):
    phi_qnn.export_model(bundle, tmp_path, soc="SM8650")
    program = phi_qnn.export_model(tmp_path, tmp_path, max_seq_len=32).manifest.program
    assert (program.soc, len(program.shards)) == ("SM8650", 2)
    file = tmp_path / "model.pte"
    written, content = file.stat().st_mtime_ns, file.read_bytes()
    phi_qnn.export_model(tmp_path, tmp_path)
    assert file.stat().st_mtime_ns == written
    file.write_bytes(bytes(len(content)))
    assert phi_qnn.export_model(tmp_path, tmp_path).programs() == [file]
    assert any(file.read_bytes())


def test_a_failed_read_keeps_the_finished_parts(checkpoint, tmp_path, monkeypatch):
    read = Checkpoint.read

    def unplugged(self, name):
        if name == "lm_head.weight":
            raise phi_qnn.PhiQnnError("Cannot read the weights")
        return read(self, name)

    with monkeypatch.context() as patch, pytest.raises(phi_qnn.PhiQnnError):
        patch.setattr(Checkpoint, "read", unplugged)
        phi_qnn.quantize_model(checkpoint, tmp_path)
    [kept] = tmp_path.rglob("layers.1.safetensors")
    written = kept.stat().st_mtime_ns
    phi_qnn.quantize_model(checkpoint, tmp_path)
    assert (tmp_path / "weights/layers.1.safetensors").stat().st_mtime_ns == written


def test_a_cache_that_the_runner_cannot_share_is_refused(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "phi3"} | tiny.longrope(48, original=4096)))
    [limit] = phi_qnn.plan(config, max_seq_len=8192).broken_limits
    assert "16a8w_kv8" in limit
    plan = phi_qnn.plan(config, max_seq_len=8192, ptq="16a8w_kv8")
    assert (plan.broken_limits, plan.programs) == ([], ["model.pte", "model-long.pte"])


def test_compare_scores_a_window_of_several_chunks(tmp_path):
    tiny.write_checkpoint(tmp_path / "model", max_position_embeddings=1200, sliding_window=600)
    phi_qnn.quantize_model(tmp_path / "model", tmp_path / "bundle", max_seq_len=1200)
    report = phi_qnn.compare_bundle(tmp_path / "bundle", text_tokens=1200, greedy_tokens=1)
    static_float = report.ladder[0]
    assert report.tokens > 1024
    assert static_float.kl < 1e-6
    assert torch.tensor(report.kl_by_position).max() < 0.02


def test_quantizing_into_the_same_bundle_keeps_its_program(bundle, checkpoint, tmp_path):
    before = phi_qnn.export_model(bundle, tmp_path).manifest
    after = phi_qnn.quantize_model(checkpoint, tmp_path, prefill_ar_len=8, max_seq_len=64)
    assert after.manifest == before
    assert after.programs() == [tmp_path / "model.pte"]


def test_one_worker_compiles_what_a_worker_for_each_shard_does(bundle, tmp_path, monkeypatch):
    logits = []
    for cores in ({0}, {0, 1}):
        monkeypatch.setattr("os.sched_getaffinity", lambda pid, cores=cores: cores)
        folder = phi_qnn.export_model(bundle, tmp_path / str(len(cores))).folder
        with phi_qnn.load(folder, "emulator") as model:
            logits.append(model.decoded_logits(tiny.token_ids(9), 8))
        for shard in (0, 1):
            log = folder / f".phi-qnn/logs/shard-{shard}.log"
            assert log.read_text().count("Seconds in the compiler") == 1
    assert torch.equal(*logits)


def test_every_calibration_file_gets_a_share(checkpoint, tmp_path):
    def weights(*texts):
        files = [tmp_path / f"{index}.txt" for index in range(len(texts))]
        for file, text in zip(files, texts):
            file.write_text(text)
        bundle = phi_qnn.quantize_model(checkpoint, tmp_path / "out", calib=files, calib_tokens=64)
        return bundle.file("weights/layers.0.safetensors").read_bytes()

    assert weights("a" * 100, "7" * 100) == weights("a" * 32 + "7" * 32)
    assert weights("a" * 100, "7" * 10) == weights("7" * 10 + "a" * 54)
