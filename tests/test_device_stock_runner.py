"""ExecuTorch's real qnn_llama_runner, built for x86, under the command line that a phone gets."""

import os

import pytest
import tiny
import torch
from phone.runners import RealRunner

import phi_qnn

pytest_plugins = ["phone.fixtures"]

pytestmark = pytest.mark.skipif(
    not os.environ.get("QNN_LLAMA_RUNNER"), reason="QNN_LLAMA_RUNNER names no x86 build"
)
PROMPT = tiny.token_ids(11)
LOOKAHEAD = phi_qnn.Lookahead(ngram=3, window=2, gcap=2)


@pytest.fixture(autouse=True)
def with_the_real_runner(phone, emulators):
    phone.runner = RealRunner(emulators)


@pytest.mark.parametrize("mode", ["hybrid", "kv", "lookahead"])
def test_tokens_and_logits_are_the_emulators(bundle, mode, on_phone, emulators, tmp_path):
    sizes = LOOKAHEAD if mode == "lookahead" else None
    phi_qnn.export_model(bundle, tmp_path / mode, model_mode=mode, lookahead=sizes, num_sharding=2)
    model, reference = on_phone(tmp_path / mode), emulators.model(tmp_path / mode)
    saved = 0
    for prompt in (PROMPT, tiny.token_ids(model.shape.max_prompt_tokens), [7]):
        result, expected = model.generate(prompt), reference.generate(prompt)
        assert (result.token_ids, result.finish_reason) == (
            expected.token_ids,
            expected.finish_reason,
        )
        # Lookahead starts from random guesses, so its passes differ from the host's.
        assert sizes or result.passes == expected.passes
        saved += len(result.token_ids) - 1 - result.passes
    assert (saved > 0) == (mode == "lookahead")
    for ids in (PROMPT, tiny.token_ids(model.max_logits_tokens)):
        torch.testing.assert_close(model.logits(ids), reference.logits(ids))


@pytest.mark.parametrize("mode", ["hybrid", "kv", "lookahead"])
def test_a_longrope_crossing(longrope_kv_bundle, mode, on_phone, emulators, tmp_path):
    sizes = LOOKAHEAD if mode == "lookahead" else None
    shape = {"model_mode": mode, "lookahead": sizes, "prefill_ar_len": 4, "max_seq_len": 48}
    bundle = phi_qnn.export_model(longrope_kv_bundle, tmp_path / mode, **shape).folder
    expected = emulators.model(bundle).generate(PROMPT).token_ids
    assert len(PROMPT + expected) > 20
    assert on_phone(bundle).generate(PROMPT).token_ids == expected


def test_the_runner_itself_stops_at_a_stop_id(bundle, on_phone, emulators, phone, monkeypatch):
    tokens = emulators.model(bundle).generate(PROMPT, 4).token_ids
    monkeypatch.setattr("phi_qnn.static_model.tokenizer.Tokenizer.stop_ids", {tokens[3]})
    runner, logs = phone.runner, []
    phone.runner = lambda *call: logs.append(runner(*call)) or logs[-1]
    assert on_phone(bundle).generate(PROMPT).token_ids == tokens
    assert '"generated_tokens":3,' in logs[0][1]


def test_sampling_follows_the_real_logits_at_the_temperature(bundle, on_phone, emulators):
    """Sampled tokens lie in the top-p set, and are not just the greedy ones."""
    tokens = on_phone(bundle).generate(PROMPT, 40, temperature=0.5).token_ids
    logits = emulators.model(bundle).logits(PROMPT + tokens)[len(PROMPT) - 1 : -1]
    shares = (logits / 0.5).softmax(-1)
    likelier = (shares * (shares > shares.gather(1, torch.tensor(tokens)[:, None]))).sum(1)
    assert likelier.max() <= 0.901
    assert likelier.max() > 0 or len(tokens) < 10
