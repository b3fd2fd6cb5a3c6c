"""Recipes: their files, their fit with chips and budgets, and their arithmetic on the emulator."""

import json
import shutil

import pytest
import tiny

import phi_qnn
from phi_qnn import PhiQnnError
from phi_qnn.configs.recipe import load_recipe, recipe_names

SETTINGS = {"prefill_ar_len": 8, "max_seq_len": 64, "calib_tokens": 512}
IDS = tiny.token_ids(22)


def recipe_file(folder, text):
    (folder / "mine.yaml").write_text(text)
    return folder / "mine.yaml"


def bit_widths(bundle):
    architecture = bundle.manifest.architecture
    return {
        architecture.tensor_name(part, matrix): bits
        for part in architecture.parts
        for matrix, bits in bundle.part(part).weight_bits.items()
    }


# Each recipe gets another layout, so that every operation meets the emulator.
MODELS = {
    "16a8w": ("phi", {"qk_layernorm": True, "hidden_act": "relu"}),
    "16a8w_kv8": ("mistral", {"sliding_window": 6}),
    "16a4w": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "16a4w_block": ("phi", {}),
    "fast": ("phi3", {"tie_word_embeddings": True, "intermediate_size": 512}),
}


@pytest.mark.parametrize("recipe", recipe_names())
def test_the_emulator_confirms_the_simulator(tmp_path, recipe):
    layout, values = MODELS[recipe]
    reference = tiny.write_checkpoint(
        tmp_path / "model", layout, **{"intermediate_size": 128} | values
    )
    phi_qnn.quantize_model(tmp_path / "model", tmp_path / "bundle", ptq=recipe, **SETTINGS)
    simulated = phi_qnn.load(tmp_path / "bundle").logits(IDS)
    with phi_qnn.load(tmp_path / "bundle", "emulator") as model:
        emulated = model.decoded_logits(IDS, 19)
    original = tiny.reference_logits(reference, IDS)
    assert tiny.mean_kl(simulated, emulated) < 2e-3
    assert tiny.mean_kl(original, emulated) == pytest.approx(
        tiny.mean_kl(original, simulated), 0.25
    )


def test_lookahead_on_the_emulator_gives_the_simulators_greedy_tokens(tmp_path):
    reference = tiny.write_checkpoint(tmp_path / "model", sliding_window=5)
    # With few likely tokens, the text repeats itself and guesses come true.
    reference.lm_head.weight[6:] *= 0.01
    reference.save_pretrained(tmp_path / "model")
    sizes = phi_qnn.Lookahead(ngram=3, window=3, gcap=3)
    settings = SETTINGS | {"model_mode": "lookahead", "lookahead": sizes}
    phi_qnn.quantize_model(tmp_path / "model", tmp_path / "bundle", **settings)
    prompt = [token % 6 for token in IDS[:6]]
    with phi_qnn.load(tmp_path / "bundle", "emulator") as model:
        result = model.generate(prompt, 40)
    tiny.assert_greedy(phi_qnn.load(tmp_path / "bundle"), prompt, result.token_ids)
    assert len(set(result.token_ids)) > 2
    assert result.passes <= len(result.token_ids) - 3


BAD_RECIPES = [
    ("weights: {bits: 8}\ncache_bit: 8", "cache_bit: Extra"),
    ("weights: {bits: 8, blocks: 16}", "weights.blocks"),
    ("cache_bits: 8", "weights: Field required"),
    ("weights: {bits: 3}", "4 or 8"),
    ("weights: {bits: 8, block: 16}", "4-bit weights only"),
    ("weights: {bits: 8}\ntransforms: [magic]", "transforms.0"),
    ("weights: {bits: 8}\nmax_kl: .nan", "max_kl"),
    ("weights: {bits: 4}\noverrides: {layers.2.q: {bits: 8}}", "'layers.2.q' matches no tensor"),
    ("weights: {bits: 8}\nweights: {bits: 4}", "duplicate key"),
    ("weights: {bits: 8", "Cannot read"),
    ("", "keys and values"),
    ("#" * 2**18, "over the limit"),
]


@pytest.mark.parametrize(("text", "words"), BAD_RECIPES, ids=[words for _, words in BAD_RECIPES])
def test_a_faulty_recipe_is_refused(checkpoint, tmp_path, text, words):
    with pytest.raises(PhiQnnError, match=words):
        phi_qnn.quantize_model(checkpoint, tmp_path / "bundle", ptq=recipe_file(tmp_path, text))
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["16a8w.yml", "16a8w.JSON"])
def test_a_recipe_file_as_editors_save_it(tmp_path, name, encoding):
    built_in = load_recipe(" 16A8W ")
    text = json.dumps(built_in.model_dump(mode="json"), indent=2)
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert load_recipe(tmp_path / name) == built_in


def test_overrides_reach_the_stored_weights_and_the_last_match_wins(checkpoint, tmp_path):
    text = """
        weights: {bits: 4}
        head: {bits: 4}
        embedding_bits: 16
        overrides:
          layers.*.down: {bits: 8}
          layers.0.[qd]*: {bits: 8}
          layers.0.down: {bits: 4, block: 32}
    """
    ptq = recipe_file(tmp_path, text)
    bundle = phi_qnn.quantize_model(checkpoint, tmp_path / "bundle", ptq=ptq, **SETTINGS)
    wide = {name: bits for name, bits in bit_widths(bundle).items() if bits != 4}
    assert wide == {"embedding": 16, "layers.0.q": 8, "layers.1.down": 8}
    tensors = bundle.part("layers.0").tensors
    assert tensors["down.multipliers"].shape == (64, 96 // 32)
    assert len(tensors["k.codes"].unique()) <= 16 < len(tensors["q.codes"].unique())


@pytest.mark.parametrize(
    ("soc", "recipe", "lacks"),
    [("SM8350", "16a4w_block", "block-wise scales"), ("sm8450", "16a8w", "16-bit cache")],
)
def test_a_recipe_that_the_chip_cannot_run_is_refused_with_those_that_fit(
    tmp_path, soc, recipe, lacks
):
    config = {"model_type": "phi3"} | tiny.SIZES | {"intermediate_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(PhiQnnError, match=lacks) as refusal:
        phi_qnn.export_model(tmp_path, tmp_path / "bundle", soc=soc, ptq=recipe)
    fitting = str(refusal.value).split("fit it: ")[1].rstrip(".").split(", ")
    assert "16a8w_kv8" in fitting
    assert not any(phi_qnn.plan(tmp_path, soc=soc, ptq=name).broken_limits for name in fitting)


def test_a_size_budget_buys_accuracy_and_is_kept(tmp_path):
    model = tmp_path / "model"
    tiny.write_checkpoint(model, hidden_size=256, intermediate_size=1024)
    settings = {"ptq": recipe_file(tmp_path, "weights: {bits: 4}"), "prefill_ar_len": 8}
    plain = phi_qnn.quantize_model(model, tmp_path / "plain", calib_tokens=256, **settings)
    budget = phi_qnn.plan(model, **settings).file_bytes + 600_000
    spent = phi_qnn.export_model(
        model, tmp_path / "spent", size_budget=budget, calib_tokens=256, **settings
    )
    assert {bits for name, bits in bit_widths(spent).items() if "layers" in name} == {4, 8}
    assert spent.manifest.weights.held_out.kl < 0.6 * plain.manifest.weights.held_out.kl
    assert (spent.folder / "model.pte").stat().st_size <= budget
    assert phi_qnn.plan(spent.folder, **settings).file_bytes > budget - 600_000


def test_a_broken_model_fails_the_export_and_leaves_the_last_bundle(checkpoint, tmp_path):
    good = phi_qnn.quantize_model(checkpoint, tmp_path / "bundle", **SETTINGS).manifest
    reference = tiny.write_checkpoint(tmp_path / "model")
    # Attention this sharp turns the least rounding error into another choice of token.
    for layer in reference.model.layers:
        layer.self_attn.qkv_proj.weight *= 300
    reference.lm_head.weight *= 10
    reference.save_pretrained(tmp_path / "model")
    for output in ("bundle", "new"):
        with pytest.raises(PhiQnnError, match="quantized model is broken: its KL"):
            phi_qnn.export_model(tmp_path / "model", tmp_path / output, **SETTINGS)
    assert phi_qnn.Bundle.open(tmp_path / "bundle").manifest == good
    assert not (tmp_path / "new").exists()


def test_blocks_are_refused_on_a_row_that_the_npu_would_sum_wrongly(tmp_path):
    tiny.write_checkpoint(tmp_path, intermediate_size=112)
    with pytest.raises(PhiQnnError, match="down has 112 columns"):
        phi_qnn.plan(tmp_path, ptq="16a4w_block")


def test_a_model_too_large_for_the_emulator_runs_in_stages(bundle, tmp_path, monkeypatch):
    with phi_qnn.load(bundle, "emulator") as model:
        whole = model.decoded_logits(IDS[:9], 8)
    monkeypatch.setattr("phi_qnn.export.compiler._EMULATOR_BYTES", 1)
    copy = shutil.copytree(bundle, tmp_path / "copy", ignore=shutil.ignore_patterns(".phi-qnn"))
    with phi_qnn.load(copy, "emulator") as model:
        assert model.decoded_logits(IDS[:9], 8).equal(whole)
    assert len(list(copy.glob(".phi-qnn/emulator/*/*.pte"))) == 2


def test_a_bundle_refuses_its_recipe_once_an_override_is_gone(checkpoint, tmp_path):
    plain = "weights: {bits: 4}\n"
    recipe = recipe_file(tmp_path, plain + "overrides: {layers.*.down: {bits: 8}}")
    bundle = phi_qnn.quantize_model(checkpoint, tmp_path / "bundle", ptq=recipe, **SETTINGS).folder
    with pytest.raises(PhiQnnError, match="already quantized"):
        phi_qnn.plan(bundle, ptq=recipe_file(tmp_path, plain))
