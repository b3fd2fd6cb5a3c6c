"""Miniatures of the published Phis, in float and on the emulator, and plans at full size."""

import json
import re

import pytest
import tiny
import torch
import transformers
from real_models import BOUNDARY, PHIS, write_miniature

import phi_qnn
from phi_qnn.configs.files import DATA, read_mapping

SHAPE = {"prefill_ar_len": 8, "max_seq_len": 32}
# Prompt and whole lengths: up to LongRoPE's boundary, and past it.
LENGTHS = [(BOUNDARY - 2, BOUNDARY), (BOUNDARY + 3, BOUNDARY + 5)]


def switched_off(phi):
    """Changes to the config that each take one feature away."""
    changes = [{"sliding_window": None}] if phi.window == 2047 else []
    if rope := phi.config().get("rope_scaling"):
        changes += [
            {"rope_scaling": rope | {"long_factor": rope["short_factor"]}},
            {"rope_scaling": rope | {"attention_factor": 1.0}},
        ]
    return changes


@pytest.mark.parametrize("name", PHIS)
def test_a_miniature_in_float_simulated_and_emulated(tmp_path, name):
    folder, bundle = tmp_path / "model", tmp_path / "bundle"
    reference = write_miniature(folder, PHIS[name].config())
    phi_qnn.quantize_model(folder, bundle, calib_tokens=1024, **SHAPE)
    exact, simulator = phi_qnn.load(folder, "float", **SHAPE), phi_qnn.load(bundle)
    with phi_qnn.load(bundle, "emulator") as emulator:
        for prompt, length in LENGTHS:
            ids = tiny.token_ids(length)
            expected = tiny.reference_logits(reference, ids)
            emulated = emulator.decoded_logits(ids, prompt)
            assert tiny.distance(expected, exact.decoded_logits(ids, prompt)) < 1e-3
            assert tiny.mean_kl(simulator.logits(ids), emulated) < 1e-4
            assert tiny.mean_kl(expected, emulated) < 0.02
        crossing = ids[: BOUNDARY - 1]
        tiny.assert_greedy(simulator, crossing, emulator.generate(crossing, 4).token_ids)
    for changes in switched_off(PHIS[name]):
        tiny.edit_config(folder, **changes)
        without = tiny.reference_logits(tiny.transformers_model(folder), ids)
        assert tiny.mean_kl(without, emulated) > 0.1


def write_config(folder, name):
    (folder / "config.json").write_text(json.dumps(PHIS[name].config()))
    return folder


@pytest.mark.parametrize("name", PHIS)
def test_a_plan_needs_only_the_config(tmp_path, cli, name):
    phi = PHIS[name]
    assert name in read_mapping(DATA / "presets.yaml")
    outcome = cli("plan", write_config(tmp_path, name), "--max-seq-len", 2048, "--json")
    plan = json.loads(outcome.stdout)
    assert not outcome.error
    assert not plan["broken_limits"]
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path, tie_word_embeddings=False)
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert plan["file_bytes"] == pytest.approx(weights, rel=0.03)
    layers = [f"layers.{index}" for index in range(phi.layers)]
    parts = [part for shard in plan["shards"] for part in shard["parts"]]
    assert parts == ["embedding", *layers, "head"]
    assert all(shard["bytes"] < 2**31 for shard in plan["shards"])
    entries = 2 * phi.layers * phi.kv_heads * phi.hidden // phi.heads
    assert plan["cache_bytes"] == entries * 2048 * 2


def test_too_few_shards_are_refused_with_a_count_that_fits(tmp_path, cli):
    write_config(tmp_path, "phi_4")
    shown = cli("plan", tmp_path, "--num-sharding", 2)
    assert "embedding" in shown.stdout
    enough = int(re.search(r"Use --num-sharding (\d+) or more", shown.error)[1])
    assert not phi_qnn.plan(tmp_path, num_sharding=enough).broken_limits
    assert phi_qnn.plan(tmp_path, num_sharding=enough - 1).broken_limits
    # The folder has no weights, so the refusal comes before any is looked for.
    assert cli("export", tmp_path, "-o", tmp_path / "out", "--num-sharding", 2).error == shown.error
    assert not (tmp_path / "out").exists()
