"""The compiled .pte against what ExecuTorch's stock runner expects of it."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import tiny
import torch

import phi_qnn
from phi_qnn.export.toolchain import worker_environment

LAYERS, KV_HEADS, HEAD_SIZE, VOCAB, CONTEXT = 2, 2, 16, 272, 64
# The chip, the type of the cache, and each method's tokens a call.
PROGRAMS = {
    "bundle": ("SM8750", "UINT16", {"prefill_forward": 8, "kv_forward": 1}),
    "old_chip_bundle": ("SM8350", "BYTE", {"kv_forward": 1}),
    "long_lookahead_bundle": ("SM8650", "UINT16", {"prefill_forward": 4, "kv_forward": 12}),
}


@pytest.fixture(scope="module")
def old_chip_bundle(checkpoint, tmp_path_factory):
    settings = {"model_mode": "kv", "max_seq_len": CONTEXT, "calib_tokens": 512, "num_sharding": 2}
    folder = tmp_path_factory.mktemp("old_chip")
    return phi_qnn.export_model(
        checkpoint, folder, soc="SM8350", ptq="16a8w_kv8", **settings
    ).folder


@pytest.fixture(scope="module")
def long_lookahead_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long_lookahead")
    tiny.write_checkpoint(folder / "model", sliding_window=9, **tiny.longrope())
    return phi_qnn.export_model(
        folder / "model",
        folder / "bundle",
        soc="SM8650",
        model_mode="lookahead",
        lookahead=phi_qnn.Lookahead(ngram=4, window=2, gcap=2),
        prefill_ar_len=4,
        max_seq_len=CONTEXT,
        calib_tokens=512,
        num_sharding=2,
    ).folder


@pytest.fixture(scope="module", params=PROGRAMS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def program(request, kind, tmp_path_factory):
    description = tmp_path_factory.mktemp("described") / "program.json"
    reader = Path(__file__).with_name("program_reader.py")
    pte = phi_qnn.Bundle.open(request.getfixturevalue(kind)).programs()[-1]
    subprocess.run([sys.executable, reader, pte, description], env=worker_environment(), check=True)
    return json.loads(description.read_text())


@pytest.fixture(scope="module")
def methods(program):
    return {name: method for name, method in program.items() if not name.startswith("get_")}


def encodings(method):
    """For each of a method's values, its encoding in every shard that touches it."""
    found = defaultdict(set)
    for call in method["calls"]:
        for argument in call["inputs"] + call["outputs"]:
            found[argument["value"]].add(tuple(argument["encoding"] or ()))
    return found


def test_inputs_and_outputs_have_the_runners_order_shapes_and_types(methods, kind):
    _, cache, rows_by_method = PROGRAMS[kind]
    assert methods.keys() == rows_by_method.keys()

    def caches(slots):
        keys, values = [1, KV_HEADS, HEAD_SIZE, slots], [1, KV_HEADS, slots, HEAD_SIZE]
        return [(keys, cache)] * LAYERS + [(values, cache)] * LAYERS

    for name, rows in rows_by_method.items():
        tensors = [(value["shape"], value["dtype"]) for value in methods[name]["values"]]
        ids, mask = ([1, rows], "INT"), ([1, 1, rows, CONTEXT], "UINT16")
        inputs, outputs = (
            [tensors[i] for i in methods[name][end]] for end in ("inputs", "outputs")
        )
        assert inputs == [ids, mask, ids, *caches(CONTEXT - rows)]
        assert outputs == [([1, rows, VOCAB], "UINT16"), *caches(rows)]


def test_only_what_passes_between_shards_is_memory_planned(methods):
    for method in methods.values():
        variables = {i: value for i, value in enumerate(method["values"]) if not value["constant"]}
        unplanned = {index for index, value in variables.items() if not value["planned"]}
        assert unplanned == {*method["inputs"], *method["outputs"]}
        assert len(variables) == len(unplanned) + 1


def test_metadata(program, methods, kind):
    decode = methods["kv_forward"]
    [(scale, zero_point)] = encodings(decode)[decode["outputs"][0]]
    expected = {
        "get_n_layers": LAYERS,
        "get_vocab_size": VOCAB,
        "get_max_seq_len": CONTEXT,
        "get_max_context_len": CONTEXT,
        "get_kv_io_bit_width": 16 if PROGRAMS[kind][1] == "UINT16" else 8,
        "get_logits_zero_point": zero_point,
    }
    assert {name: program[name] for name in expected} == expected
    assert all(type(program[name]) is int for name in expected)
    assert program["get_logits_scale"] == pytest.approx(scale)


def test_a_cache_has_one_encoding_in_and_out_of_every_method(methods):
    for cache in range(2 * LAYERS):
        seen = set()
        for method in methods.values():
            found = encodings(method)
            seen |= found[method["inputs"][3 + cache]] | found[method["outputs"][1 + cache]]
        [(scale, _)] = seen
        assert scale > 0


def test_shards_agree_on_what_they_pass_on_and_65535_is_visible(methods):
    for method in methods.values():
        found = encodings(method)
        assert {zero_point for _, zero_point in found.pop(method["inputs"][1])} == {65535}
        assert all(len(seen) == 1 for seen in found.values())


def test_each_shard_is_one_context_for_all_methods_with_its_own_signature(methods, kind):
    [(first, second)] = {tuple(call["signature"] for call in m["calls"]) for m in methods.values()}
    assert first != second
    for method in methods.values():
        for call in method["calls"]:
            assert (call["backend"], call["magic"]) == ("QnnBackend", 0x5678ABCD)
            assert (call["soc"], call["shared_buffer"]) == (PROGRAMS[kind][0], True)
            assert all(argument["name"].startswith("output_") for argument in call["outputs"])
            for argument in call["inputs"] + call["outputs"]:
                assert argument["shape"] == method["values"][argument["value"]]["shape"]
                assert "mutbuf_" not in argument["name"]


def test_both_methods_share_one_copy_of_the_weights_as_planned(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048}
    reference = tiny.write_checkpoint(tmp_path / "model", **sizes)
    phi_qnn.export_model(tmp_path / "model", tmp_path / "bundle", calib_tokens=128)
    size = (tmp_path / "bundle" / "model.pte").stat().st_size
    assert 1 < size / reference.num_parameters() < 1.2
    assert phi_qnn.plan(tmp_path / "model").file_bytes == pytest.approx(size, rel=0.1)


def test_the_shard_count_does_not_change_the_result(bundle, checkpoint, tmp_path):
    whole = phi_qnn.export_model(bundle, tmp_path, num_sharding=1)
    assert len(whole.manifest.program.shards) == 1
    ids = tiny.token_ids(22)
    results = []
    for folder in (bundle, tmp_path):
        with phi_qnn.load(folder, "emulator") as model:
            results.append(model.decoded_logits(ids, 19))
    assert torch.equal(*results)
    assert tiny.mean_kl(phi_qnn.load(bundle).logits(ids), results[0]) < 1e-4
    original = tiny.reference_logits(tiny.transformers_model(checkpoint), ids)
    assert tiny.mean_kl(original, results[0]) < 0.01


def test_the_kv_mode_runs_on_an_old_chips_emulator(old_chip_bundle):
    ids = tiny.token_ids(10)
    with phi_qnn.load(old_chip_bundle, "emulator") as model:
        assert tiny.mean_kl(phi_qnn.load(old_chip_bundle).logits(ids), model.logits(ids)) < 2e-3


def test_a_vocabulary_of_200064_fits_with_the_head_in_a_shard_of_its_own(tmp_path):
    sizes = {"vocab_size": 200064, "hidden_size": 32, "num_hidden_layers": 3}
    reference = tiny.write_checkpoint(tmp_path / "model", tie_word_embeddings=True, **sizes)
    settings = {"prefill_ar_len": 4, "max_seq_len": 16, "calib_tokens": 256, "num_sharding": 3}
    bundle = phi_qnn.export_model(tmp_path / "model", tmp_path / "bundle", **settings)
    assert bundle.manifest.program.shards[-1] == ["head"]
    ids = [0, 32768, 65535, 65536, 199999, 200063]
    with phi_qnn.load(bundle.folder, "emulator") as model:
        assert (
            tiny.mean_kl(tiny.reference_logits(reference, ids), model.decoded_logits(ids, 4)) < 0.01
        )
