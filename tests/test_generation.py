"""The generation loop: prompts, stop ids, streaming, sampling and lookahead."""

import json
import shutil
from collections import Counter

import pytest
import tiny
import torch
import transformers

import phi_qnn
from phi_qnn import PhiQnnError

PROMPT = tiny.token_ids(10)


def load(folder, **shape):
    return phi_qnn.load(folder, "float", **{"prefill_ar_len": 8, "max_seq_len": 64} | shape)


@pytest.fixture(scope="module")
def model(checkpoint):
    return load(checkpoint)


@pytest.fixture(scope="module")
def reference(checkpoint):
    return tiny.transformers_model(checkpoint)


def test_text_goes_through_the_chat_template(model, reference, checkpoint):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß"}]
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    result = model.generate("Grüß", 8, system_prompt="Be brief.")
    assert result.prompt_tokens == len(ids)
    assert result.token_ids == tiny.reference_greedy(reference, ids, 8)
    assert model.generate(messages, 8).token_ids == result.token_ids


@pytest.mark.parametrize("place", ["config.json", "generation_config.json", "tokenizer"])
def test_a_stop_id_counts_wherever_it_is_stated(checkpoint, reference, tmp_path, place):
    endless = tiny.reference_greedy(reference, PROMPT, 8)
    stop = endless[4]
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    if place == "tokenizer":
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stop)
        tokenizer.save_pretrained(folder)
    elif place == "config.json":
        tiny.edit_config(folder, eos_token_id=stop)
    else:
        (folder / place).write_text(json.dumps({"eos_token_id": [270, stop]}))
    result = load(folder).generate(PROMPT, 8)
    assert result.token_ids == endless[: endless.index(stop) + 1]
    assert result.finish_reason == "stop"
    assert result.text == load(checkpoint).generate(PROMPT, len(result.token_ids) - 1).text


def test_generation_ends_at_the_count_or_at_the_end_of_the_context(model, reference):
    counted = model.generate(PROMPT, 3)
    assert (len(counted.token_ids), counted.passes, counted.finish_reason) == (3, 2, "length")
    longest = tiny.token_ids(56)
    full = model.generate(longest)
    assert full.token_ids == tiny.reference_greedy(reference, longest, 8)
    assert full.finish_reason == "context"


def test_streamed_pieces_make_up_the_text(model, checkpoint):
    pieces = []
    result = model.generate(PROMPT, 30, on_text=pieces.append)
    text = transformers.AutoTokenizer.from_pretrained(checkpoint).decode(result.token_ids)
    assert len(pieces) > 5
    assert "".join(pieces) == result.text == text.rstrip("\N{REPLACEMENT CHARACTER}")


def test_a_character_of_several_tokens_streams_whole(model):
    decode = model.tokenizer.stream_decoder(model.tokenizer.encode("a"))
    assert [decode(token) for token in model.tokenizer.encode("é雪!")] == [
        "",
        "é",
        "",
        "",
        "雪",
        "!",
    ]


def test_samples_follow_transformers_distribution(model, reference):
    scores = tiny.reference_logits(reference, PROMPT[:2])[-1:] / 0.4
    shares = transformers.TopPLogitsWarper(0.9)(None, scores).softmax(-1)[0]
    torch.manual_seed(0)
    drawn = Counter(model.generate(PROMPT[:2], 1, 0.4).token_ids[0] for _ in range(400))
    assert len(drawn) > 3
    assert all(shares[token] > 0 for token in drawn)
    assert max(abs(drawn[token] / 400 - share) for token, share in enumerate(shares)) < 0.06


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([],), "empty"),
        (([272],), "272 is not in the model's vocabulary"),
        (([-1],), "-1 is not in the model's vocabulary"),
        ((tiny.token_ids(57),), "57 tokens.*at most 56.*--max-seq-len"),
        ((PROMPT, 0), "max_new_tokens"),
        ((PROMPT, 4, -1.0), "temperature"),
        ((PROMPT, 4, float("nan")), "temperature"),
        (("\udc80",), "Unicode"),
    ],
)
def test_an_impossible_request_is_refused(model, arguments, words):
    with pytest.raises(PhiQnnError, match=words):
        model.generate(*arguments)


LOOKAHEAD_MODELS = {
    "plain": {},
    "window": {"sliding_window": 5},
    "LongRoPE": tiny.longrope(original=60),
}


@pytest.mark.parametrize("sizes", [(3, 2, 2), (5, 4, 4), (4, 7, 1)], ids=str)
@pytest.mark.parametrize("values", LOOKAHEAD_MODELS.values(), ids=LOOKAHEAD_MODELS)
def test_lookahead_gives_the_greedy_tokens_in_fewer_passes(tmp_path, values, sizes):
    # With few tokens to choose from, the text repeats itself and guesses come true.
    reference = tiny.write_checkpoint(tmp_path, **values, vocab_size=6, eos_token_id=None)
    settings = phi_qnn.Lookahead(**dict(zip(("ngram", "window", "gcap"), sizes)))
    model = load(tmp_path, model_mode="lookahead", lookahead=settings, max_seq_len=160)
    prompt = [token % 6 for token in PROMPT]
    result = model.generate(prompt, 100)
    assert result.token_ids == tiny.reference_greedy(reference, prompt, 100)
    assert result.passes < 90


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        (torch.ones(2, 4, dtype=torch.long), "batch"),
        (["one", "two"], "at a time"),
        ([{"role": "user"}], "no content"),
    ],
    ids=["ids", "texts", "message"],
)
def test_a_prompt_of_the_wrong_form_is_refused(model, prompt, words):
    with pytest.raises(PhiQnnError, match=words):
        model.generate(prompt, 1)
