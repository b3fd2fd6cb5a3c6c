import json
import shutil
from html.parser import HTMLParser

import pytest
import tiny
import torch
import transformers
from typer.testing import CliRunner

import phi_qnn
from phi_qnn.cli.main import app
from phi_qnn.compare import passes
from phi_qnn.compare.page import render_page
from phi_qnn.compare.tables import print_report
from phi_qnn.errors import PhiQnnError

TEXT = "The ferry left at six, and the gulls followed it as far as the last buoy. " * 3
SHAPE = {"prefill_ar_len": 8, "max_seq_len": 64}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "ferry.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture(scope="module")
def report(bundle, text):
    return phi_qnn.compare_bundle(bundle, text=text)


def quantized(folder, recipe=None, **options):
    if recipe:
        (folder / "recipe.json").write_text(json.dumps(recipe))
        options["ptq"] = folder / "recipe.json"
    phi_qnn.quantize_model(
        folder / "model", folder / "bundle", **{"calib_tokens": 256} | SHAPE | options
    )
    return folder / "bundle"


def text_ids(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint).encode(TEXT)


def test_the_figures_equal_those_of_whole_models_run_window_by_window(report, bundle, checkpoint):
    original = transformers.AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)
    windows = torch.tensor(text_ids(checkpoint)[:192]).view(3, 64)[:, :56]
    expected = original(windows).logits
    ours = torch.stack([phi_qnn.load(bundle).logits(window) for window in windows])
    kl = (expected.softmax(-1) * (expected.log_softmax(-1) - ours.log_softmax(-1))).sum(-1)

    def perplexity(logits):
        return float(torch.nn.functional.cross_entropy(logits[:, :-1].mT, windows[:, 1:]).exp())

    assert (report.tokens, report.windows) == (168, 3)
    assert report.kl == pytest.approx(float(kl.mean()), rel=0.02)
    assert report.kl_p99 == pytest.approx(float(kl.quantile(0.99)), rel=0.1)
    assert report.kl_by_position == pytest.approx(kl.mean(0).tolist(), rel=0.2)
    assert report.worst_tokens[0].kl == pytest.approx(float(kl.max()), rel=0.1)
    same = (expected.argmax(-1) == ours.argmax(-1)).float().mean()
    assert report.top1 == pytest.approx(float(same), abs=0.01)
    assert report.float_perplexity == pytest.approx(perplexity(expected), rel=1e-5)
    assert report.perplexity == pytest.approx(perplexity(ours), rel=2e-4)
    noise = ((expected - ours).var(-1) / expected.var(-1)).mean()
    assert report.sqnr_db == pytest.approx(float(-10 * noise.log10()), abs=0.1)


def test_cutting_the_work_into_smaller_pieces_changes_nothing(report, bundle, text, monkeypatch):
    for name, tokens in {"_ROUND_TOKENS": 120, "_BATCH_TOKENS": 60, "_HEAD_TOKENS": 11}.items():
        monkeypatch.setattr(passes, name, tokens)
    cut = phi_qnn.compare_bundle(bundle, text=text)
    assert cut.greedy == report.greedy
    assert cut.float_perplexity == pytest.approx(report.float_perplexity, rel=1e-5)
    assert cut.kl_by_position == pytest.approx(report.kl_by_position, rel=0.2)
    for ours, whole in zip(cut.layers, report.layers, strict=True):
        assert ours.sqnr_db == pytest.approx(whole.sqnr_db, abs=0.1)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("phi", {"partial_rotary_factor": 0.5, "qk_layernorm": True}),
        ("llama", {"tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 5}),
        ("phi3", tiny.longrope()),
    ],
)
def test_each_layout_is_scored_on_a_text_shorter_than_a_window(tmp_path, text, layout, settings):
    original = tiny.write_checkpoint(tmp_path / "model", layout, **settings)
    report = phi_qnn.compare_bundle(quantized(tmp_path), text=text, text_tokens=30)
    ids = torch.tensor([text_ids(tmp_path / "model")[:30]])
    expected = original(ids, labels=ids).loss.exp()
    assert report.float_perplexity == pytest.approx(float(expected), rel=1e-5)
    static_float, simulator = report.ladder
    assert static_float.sqnr_db > 90 > simulator.sqnr_db > 25
    assert min(layer.sqnr_db for layer in report.layers) > 25


def test_a_coarse_layer_stands_out_and_greedy_outputs_part_where_they_really_do(tmp_path, text):
    original = tiny.write_checkpoint(tmp_path / "model", num_hidden_layers=3)
    bundle = quantized(tmp_path, {"weights": {"bits": 8}, "overrides": {"layers.1.*": {"bits": 4}}})
    report = phi_qnn.compare_bundle(bundle, text=text)
    _, before, coarse, after, _ = report.layers
    assert coarse.own_sqnr_db + 15 < min(before.own_sqnr_db, after.own_sqnr_db)
    assert after.sqnr_db + 15 < before.sqnr_db

    prompt = text_ids(tmp_path / "model")[:16]
    ours = phi_qnn.load(bundle).generate(prompt, 32).token_ids
    same = [a == b for a, b in zip(ours, tiny.reference_greedy(original, prompt, 32))]
    assert (report.greedy.token_ids, report.greedy.first_difference) == (ours, same.index(False))


def test_a_poor_calibration_shows_as_saturation(tmp_path, text, report):
    tiny.write_checkpoint(tmp_path / "model")
    (tmp_path / "dull.txt").write_text("a" * 64)
    bundle = quantized(tmp_path, calib=tmp_path / "dull.txt")
    layers = phi_qnn.compare_bundle(bundle, text=text).layers
    worst = max(layers, key=lambda layer: layer.saturation)
    assert worst.saturation > 0.01 and worst.saturated_site
    assert max(layer.saturation for layer in report.layers) < 0.001


def test_the_emulator_is_the_top_rung_and_confirms_the_simulator(bundle, text):
    report = phi_qnn.compare_bundle(bundle, on="Emulator", text=text)
    _, simulator, emulator, between = report.ladder
    assert (between.reference, between.name) == ("simulator", "emulator")
    assert report.kl == emulator.kl != simulator.kl
    assert emulator.kl == pytest.approx(simulator.kl, rel=0.25)
    assert 0 < between.kl < simulator.kl


def test_a_moved_original_is_asked_for_and_a_wrong_one_refused(tmp_path, checkpoint):
    tiny.write_checkpoint(tmp_path / "model", num_hidden_layers=1)
    bundle = quantized(tmp_path)
    shutil.move(tmp_path / "model", tmp_path / "moved")
    with pytest.raises(PhiQnnError, match=r"no longer at .* --model"):
        phi_qnn.compare_bundle(bundle)
    with pytest.raises(PhiQnnError, match="differs from the bundle in layers"):
        phi_qnn.compare_bundle(bundle, model=checkpoint)
    assert phi_qnn.compare_bundle(bundle, model=tmp_path / "moved", text_tokens=64).kl < 0.01


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"on": "float"}, "Choose one of simulator"),
        ({"text_tokens": 1}, "too few"),
        ({"text_tokens": 0}, "Ask for 1 to"),
        ({"text": "absent.txt"}, "absent.txt"),
        ({"min_top1": 95}, "min_top1"),
        ({"max_kl": float("nan")}, "max_kl"),
    ],
)
def test_bad_options_are_refused(bundle, options, cause):
    with pytest.raises(PhiQnnError, match=cause):
        phi_qnn.compare_bundle(bundle, **options)


def test_thresholds_set_the_exit_status_and_the_results_still_appear(bundle, text, tmp_path):
    def run(options):
        page = ["--html", str(tmp_path / "new" / "report.html")]
        command = ["compare", str(bundle), "--text", str(text), *page, *options.split()]
        return CliRunner().invoke(app, command)

    met = run("--max-kl 0.1 --max-kl-p99 1 --min-top1 0.5 --max-perplexity-ratio 1.1")
    assert met.exit_code == 0 and "static float" in met.stdout
    missed = run("--json --max-kl 0 --max-kl-p99 0 --min-top1 1 --max-perplexity-ratio 0.5")
    figures = json.loads(missed.stdout)
    assert missed.exit_code == 3
    assert len(figures["failures"]) == 3 + (figures["top1"] < 1)
    assert f"{figures['kl']:.5f}" in met.stdout
    assert "above the threshold" in missed.stderr
    assert "above the threshold" in (tmp_path / "new" / "report.html").read_text("utf-8")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_model_text_stays_text_in_the_page_and_the_terminal(report, capsys):
    odd = "</samp><script>x</script>[/b]{{ 7 }}\x1b[2J"
    texts = dict.fromkeys(("prompt", "shared_text", "later_text", "original_token"), odd)
    worst = dict.fromkeys(("context", "token", "original_token"), odd)
    changes = dict.fromkeys(("model", "recipe", "text"), odd) | {
        "greedy": report.greedy.model_copy(update=texts | {"first_difference": 1}),
        "worst_tokens": [report.worst_tokens[0].model_copy(update=worst)],
    }
    odd_report = report.model_copy(update=changes)
    page = Page(render_page(odd_report))
    assert odd in page.text and "script" not in page.tags
    assert page.tags.count("svg") == 3
    assert all(link.startswith("#") for link in page.links)
    print_report(odd_report)
    printed = capsys.readouterr().out
    assert "[/b]" in printed and "\x1b" not in printed


def test_a_misspelled_threshold_is_refused(bundle):
    with pytest.raises(TypeError, match="min_top_1"):
        phi_qnn.compare_bundle(bundle, min_top_1=0.99)
