"""Checkpoints as users have them, and the ones that are refused."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import phi_qnn
from phi_qnn import PhiQnnError

IDS = tiny.token_ids(20)
SHAPE = {"prefill_ar_len": 8, "max_seq_len": 40}


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


def take_tensors(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def put_tensors(folder, tensors, name="model.safetensors"):
    save_file(tensors, folder / name, {"format": "pt"})


def assert_read_like_transformers(folder, ids=IDS, reference=None):
    expected = tiny.reference_logits(tiny.transformers_model(reference or folder), ids)
    assert tiny.distance(expected, phi_qnn.load(folder, "float", **SHAPE).logits(ids)) < 1e-3


def assert_refused(folder, words):
    output = folder.parent / "bundle"
    with pytest.raises(PhiQnnError, match=words) as refusal:
        phi_qnn.export_model(folder, output, calib_tokens=64, **SHAPE)
    assert "\n" not in str(refusal.value)
    assert not output.exists()
    return str(refusal.value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights(folder, dtype):
    put_tensors(folder, {name: t.to(dtype) for name, t in take_tensors(folder).items()})
    assert_read_like_transformers(folder)


def test_a_fine_tune_in_shards_with_added_tokens(folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<tool{index}>" for index in range(20)])
    model = tiny.transformers_model(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tuned = tmp_path / "my fine-tune"
    model.save_pretrained(tuned, max_shard_size="100KB")
    tokenizer.save_pretrained(tuned)
    assert len(list(tuned.glob("*.safetensors"))) > 2
    assert_read_like_transformers(tuned, [*IDS, 280])
    phi_qnn.quantize_model(tuned, tmp_path / "bundle", calib_tokens=256, **SHAPE)
    assert 280 in phi_qnn.load(tmp_path / "bundle").encode("<tool19>")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_of_tensors(folder, zipped):
    tensors = take_tensors(folder) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_read_like_transformers(folder)


def test_pickles_in_shards(folder):
    tensors = take_tensors(folder)
    files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    index = json.dumps({"metadata": {}, "weight_map": files})
    (folder / "pytorch_model.bin.index.json").write_text(index)
    assert_read_like_transformers(folder)


def test_the_weight_file_that_the_config_names_wins(folder):
    tensors = load_file(folder / "model.safetensors")
    put_tensors(folder, {name: -tensor for name, tensor in tensors.items()}, "tuned.safetensors")
    tiny.edit_config(folder, transformers_weights="tuned.safetensors")
    assert_read_like_transformers(folder)


@pytest.mark.parametrize("left_out", ["lm_head.weight", "model.embed_tokens.weight", None])
def test_a_tied_head_stored_under_either_name_or_both(folder, left_out):
    tiny.edit_config(folder, tie_word_embeddings=True)
    put_tensors(folder, {n: t for n, t in take_tensors(folder).items() if n != left_out})
    assert_read_like_transformers(folder)


@pytest.mark.parametrize("layout", ["phi3", "phi", "llama", "mistral"])
def test_a_config_as_transformers_5_writes_it(tmp_path, layout):
    values = tiny.longrope(4 if layout == "phi" else 8) | {"rope_theta": 500.0}
    tiny.write_checkpoint(tmp_path, layout, **values).save_pretrained(tmp_path)
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    assert_read_like_transformers(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(folder, checkpoint, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text().replace(", ", ",\r\n"), encoding)
    assert_read_like_transformers(folder, reference=checkpoint)
    text = phi_qnn.load(folder, "float").generate("Hi", 4).text
    assert text == phi_qnn.load(checkpoint, "float").generate("Hi", 4).text


def test_a_cached_sharded_hub_model_needs_no_network(checkpoint, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    snapshot = repository / "snapshots" / commit
    tiny.transformers_model(checkpoint).save_pretrained(snapshot, max_shard_size="100KB")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_read_like_transformers("someone/tiny", reference=checkpoint)


def test_code_named_by_auto_map_never_runs(folder, checkpoint, tmp_path):
    marker = tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w')\n")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    tiny.edit_config(folder, auto_map=classes)
    path = folder / "tokenizer_config.json"
    own_tokenizer = {"auto_map": {"AutoTokenizer": ["custom.Slow", "custom.Fast"]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own_tokenizer))
    assert_read_like_transformers(folder, reference=checkpoint)
    phi_qnn.quantize_model(folder, tmp_path / "bundle", calib_tokens=256, **SHAPE)
    assert phi_qnn.load(tmp_path / "bundle").generate("Hi", 2).token_ids
    assert not marker.exists()


def test_code_in_a_pickle_never_runs(folder, tmp_path):
    class LeavesAMark:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(take_tensors(folder) | {"extra": LeavesAMark()}, folder / "pytorch_model.bin")
    assert "weights_only" not in assert_refused(folder, "more than plain tensors")
    assert not (tmp_path / "ran").exists()


REFUSED_CONFIGS = [
    ({"model_type": "phi-msft"}, "old phi-msft layout.*current revision"),
    ({"model_type": "phi3small"}, "Phi-3-small"),
    ({"model_type": "phimoe"}, "MoE"),
    ({"model_type": "phi3_v"}, "multimodal"),
    ({"model_type": "phi4mm"}, "multimodal"),
    ({"model_type": "gpt2"}, "gpt2.*phi3"),
    ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
    ({"hidden_act": "mish"}, "hidden_act"),
    ({"is_causal": False}, "is_causal"),
    ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
    ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
    ({"rope_scaling": {"type": "yarn", "factor": 2.0}}, "yarn"),
    ({"rope_scaling": tiny.longrope(6)["rope_scaling"] | {"long_mscale": 1.2}}, "long_mscale"),
    (tiny.longrope(5), "short_factor"),
    ({"partial_rotary_factor": 0.45}, "partial_rotary_factor"),
    ({"partial_rotary_factor": 2.0}, "partial_rotary_factor"),
    ({"model_type": "llama"}, "partial_rotary_factor"),
    ({"model_type": "llama", "partial_rotary_factor": 1} | tiny.longrope(kind="yarn"), "yarn"),
    ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ({"num_attention_heads": 0}, "num_attention_heads"),
    ({"num_hidden_layers": 10**9}, "num_hidden_layers.*256"),
    ({"hidden_size": "64"}, "hidden_size"),
    ({"sliding_window": 0}, "sliding_window"),
    ({"max_position_embeddings": 32}, "Lower --max-seq-len"),
]


@pytest.mark.parametrize(("values", "words"), REFUSED_CONFIGS, ids=lambda value: str(value)[:40])
def test_a_config_is_refused_by_name_before_weights_are_looked_for(folder, values, words):
    take_tensors(folder)
    tiny.edit_config(folder, **values)
    assert_refused(folder, words)


HEAD, DOWN = "lm_head.weight", "model.layers.1.mlp.down_proj.weight"
FAULTY_TENSORS = {
    "missing": ({DOWN: None}, f"{DOWN} is missing"),
    "untied head missing": ({HEAD: None}, f"{HEAD} is missing"),
    "misshapen": ({HEAD: torch.ones(300, 64)}, rf"{HEAD} has shape \(300, 64\)"),
    "extra": ({"lm_head.bias": torch.ones(272)}, "no place for, such as lm_head.bias"),
    "integer": ({DOWN: torch.ones(64, 96, dtype=torch.int8)}, "already quantized"),
    "8-bit float": ({DOWN: torch.ones(64, 96).to(torch.float8_e4m3fn)}, "already quantized"),
    "NaN": ({DOWN: torch.full((64, 96), torch.nan)}, f"{DOWN} holds NaN"),
}


@pytest.mark.parametrize(("changes", "words"), FAULTY_TENSORS.values(), ids=FAULTY_TENSORS)
def test_a_faulty_tensor_is_named(folder, changes, words):
    put_tensors(
        folder, {n: t for n, t in (take_tensors(folder) | changes).items() if t is not None}
    )
    assert_refused(folder, words)


NO_WEIGHTS, NO_CONFIG = {"model.safetensors": None}, {"config.json": None}
INDEX = "model.safetensors.index.json"
FAULTY_FILES = {
    "adapter alone": (NO_WEIGHTS | NO_CONFIG | {"adapter_config.json": "{}"}, "merge_and_unload"),
    "adapter beside its base": ({"adapter_config.json": "{}"}, "merge_and_unload"),
    "GGUF alone": (NO_WEIGHTS | NO_CONFIG | {"phi.Q4.gguf": "GGUF"}, "GGUF"),
    "GGUF with a config": (NO_WEIGHTS | {"phi.Q4.gguf": "GGUF"}, "GGUF"),
    "no config": (NO_CONFIG, "no config.json"),
    "cut config": ({"config.json": '{"model_type": "ph'}, "Cannot read .*config.json"),
    "no tokenizer": ({"tokenizer.json": None}, "no tokenizer"),
    "Git LFS pointer": (
        {"model.safetensors": "version 1\noid sha256:0\n"},
        "Cannot read the weights",
    ),
    "lost shard": (NO_WEIGHTS | {INDEX: '{"weight_map": {"a": "2.safetensors"}}'}, "2.safetensors"),
    "empty index": (NO_WEIGHTS | {INDEX: "{}"}, "damaged"),
    "shard elsewhere": (NO_WEIGHTS | {INDEX: '{"weight_map": {"a": "../b.bin"}}'}, "outside"),
}


@pytest.mark.parametrize(("files", "words"), FAULTY_FILES.values(), ids=FAULTY_FILES)
def test_a_folder_that_is_no_whole_checkpoint_gets_its_remedy(folder, files, words):
    for name, text in files.items():
        (folder / name).unlink(missing_ok=True)
        if text is not None:
            (folder / name).write_text(text)
    assert_refused(folder, words)
