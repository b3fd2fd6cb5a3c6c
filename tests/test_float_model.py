"""The float decoder against transformers."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import phi_qnn

EXACT, FAR = 1e-3, 0.1
SHAPE = {"prefill_ar_len": 8, "max_seq_len": 40}


def load(folder, **shape):
    return phi_qnn.load(folder, on="float", **SHAPE | shape)


def error(model, reference, length):
    ids = tiny.token_ids(length, seed=length)
    return tiny.distance(tiny.reference_logits(reference, ids), model.logits(ids))


def assert_matches(model, reference, prompt_length, new_tokens=5):
    """Through chunked prefill, through the decode path, and in generation."""
    assert error(model, reference, prompt_length) < EXACT
    ids = tiny.token_ids(prompt_length + new_tokens)
    decoded = model.decoded_logits(ids, prompt_length)
    assert tiny.distance(tiny.reference_logits(reference, ids), decoded) < EXACT
    expected = tiny.reference_greedy(reference, ids[:prompt_length], new_tokens)
    assert model.generate(ids[:prompt_length], new_tokens).token_ids == expected


@pytest.mark.parametrize("mode", ["hybrid", "kv"])
@pytest.mark.parametrize("layout", ["phi3", "phi", "llama", "mistral"])
def test_prompts_shorter_than_equal_to_and_longer_than_a_chunk(tmp_path, layout, mode):
    reference = tiny.write_checkpoint(tmp_path, layout)
    model = load(tmp_path, model_mode=mode)
    for length in (1, 7, 8, 9, 21, 32):
        assert_matches(model, reference, length)


OPTIONS = {
    "one KV head": ("phi3", {"num_key_value_heads": 1}),
    "four KV heads": ("phi3", {"num_key_value_heads": 4}),
    "null KV heads": ("phi3", {"num_key_value_heads": None}),
    "head size 24": ("phi3", {"hidden_size": 96}),
    "head size apart from the width": ("phi3", {"head_dim": 24}),
    "the same in llama": ("llama", {"head_dim": 10}),
    "tied head": ("phi3", {"tie_word_embeddings": True}),
    "tied head with a bias": ("phi", {"tie_word_embeddings": True}),
    "query and key norms": ("phi", {"qk_layernorm": True}),
    "attention biases": ("llama", {"attention_bias": True}),
    "MLP biases": ("llama", {"mlp_bias": True}),
    "bias keys that phi3 does not read": ("phi3", {"attention_bias": True, "mlp_bias": True}),
    "a window that llama does not read": ("llama", {"sliding_window": 4}),
    "null window": ("phi3", {"sliding_window": None}),
    "window of 262144": ("phi3", {"sliding_window": 262144}),
    "large RMSNorm epsilon": ("phi3", {"rms_norm_eps": 0.1}),
    "large LayerNorm epsilon": ("phi", {"layer_norm_eps": 0.1}),
    "theta": ("phi3", {"rope_theta": 250000}),
    "linear RoPE": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "linear partial RoPE": ("phi", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
} | {
    name: ("phi", {"hidden_act": name})
    for name in ("relu", "swish", "gelu", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh")
}


@pytest.mark.parametrize(("layout", "values"), OPTIONS.values(), ids=OPTIONS)
def test_each_option_is_read_as_transformers_reads_it(tmp_path, layout, values):
    reference = tiny.write_checkpoint(tmp_path, layout, **values)
    assert_matches(load(tmp_path), reference, 11, new_tokens=3)


@pytest.mark.parametrize("layout", ["phi3", "mistral"])
def test_the_window_counts_as_transformers_counts(tmp_path, layout):
    reference = tiny.write_checkpoint(tmp_path, layout, sliding_window=4)
    for chunk in (3, 4, 8):
        assert_matches(load(tmp_path, prefill_ar_len=chunk), reference, 12)
    for wrong in (None, 3, 5):
        tiny.edit_config(tmp_path, sliding_window=wrong)
        assert error(load(tmp_path), reference, 12) > FAR


@pytest.mark.parametrize(
    "stated", [{}, {"factor": 4.0}, {"factor": 1.0}, {"attention_factor": 1.3}]
)
def test_longrope_scales_attention_at_every_position(tmp_path, stated):
    values = tiny.longrope()
    values["rope_scaling"] |= stated
    reference = tiny.write_checkpoint(tmp_path, **values)
    assert error(load(tmp_path, max_seq_len=16), reference, 8) < EXACT
    other = 1.2 if stated == {"factor": 1.0} else 1.0
    tiny.edit_config(tmp_path, rope_scaling=values["rope_scaling"] | {"attention_factor": other})
    assert error(load(tmp_path), reference, 8) > FAR


@pytest.mark.parametrize("layout", ["phi3", "llama"])
def test_one_model_serves_both_sides_of_the_boundary_in_any_order(tmp_path, layout):
    reference = tiny.write_checkpoint(tmp_path, layout, **tiny.longrope())
    model = load(tmp_path)
    for length in (20, 8, 17, 16, 14, 15):
        assert_matches(model, reference, length, new_tokens=6)


@pytest.mark.parametrize(("kept", "wrong_length"), [("short_factor", 17), ("long_factor", 16)])
def test_one_set_of_factors_is_far_off_on_the_other_side(tmp_path, kept, wrong_length):
    values = tiny.longrope()
    reference = tiny.write_checkpoint(tmp_path, **values)
    same = dict.fromkeys(("short_factor", "long_factor"), values["rope_scaling"][kept])
    tiny.edit_config(tmp_path, rope_scaling=values["rope_scaling"] | same)
    assert error(load(tmp_path), reference, wrong_length) > FAR


def test_crossing_the_boundary_gives_what_transformers_generates(tmp_path):
    reference = tiny.write_checkpoint(tmp_path, **tiny.longrope())
    ids = tiny.token_ids(14)
    expected = reference.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)
    assert load(tmp_path).generate(ids, 12).token_ids == expected[0, 14:].tolist()


@pytest.mark.parametrize("key", ["type", "rope_type"])
@pytest.mark.parametrize("kind", ["su", "yarn", "longrope"])
def test_every_spelling_of_longrope_means_the_same(tmp_path, kind, key):
    reference = tiny.write_checkpoint(tmp_path, **tiny.longrope())
    tiny.edit_config(tmp_path, **tiny.longrope(kind=kind, key=key))
    model = load(tmp_path)
    assert max(error(model, reference, length) for length in (8, 20)) < EXACT


def test_factor_lists_cover_the_rotary_part_only(tmp_path):
    reference = tiny.write_checkpoint(tmp_path, partial_rotary_factor=0.75, **tiny.longrope(6))
    assert_matches(load(tmp_path), reference, 14)
    tiny.edit_config(tmp_path, partial_rotary_factor=1.0, **tiny.longrope(8))
    assert error(load(tmp_path), reference, 14) > FAR


NARROW = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}


def test_the_real_window_of_2047(tmp_path):
    values = NARROW | {"max_position_embeddings": 4096, "sliding_window": 2047}
    reference = tiny.write_checkpoint(tmp_path, **values)
    shape = {"prefill_ar_len": 128, "max_seq_len": 2560}
    ids = tiny.token_ids(2400)
    expected = tiny.reference_logits(reference, ids)
    model = load(tmp_path, **shape)
    assert tiny.distance(expected, model.logits(ids)) < EXACT
    assert tiny.distance(expected[:2054], model.decoded_logits(ids[:2054], 2040)) < EXACT
    tiny.edit_config(tmp_path, sliding_window=None)
    unbounded = load(tmp_path, **shape).logits(ids)
    assert tiny.distance(expected[:2047], unbounded[:2047]) < EXACT
    assert tiny.distance(expected[2047:], unbounded[2047:]) > FAR


def test_the_real_boundary_of_4096(tmp_path):
    reference = tiny.write_checkpoint(tmp_path, **NARROW | tiny.longrope(original=4096))
    model = load(tmp_path, prefill_ar_len=128, max_seq_len=4352)
    ids = tiny.token_ids(4097)
    short, long = (tiny.reference_logits(reference, ids[:end]) for end in (4096, 4097))
    assert tiny.distance(short, long[:-1]) > FAR
    assert tiny.distance(long, model.logits(ids)) < EXACT
    assert tiny.distance(short, model.logits(ids[:-1])) < EXACT
    assert model.generate(ids[:4095], 4).token_ids == tiny.reference_greedy(
        reference, ids[:4095], 4
    )


@st.composite
def configs(draw):
    layout = draw(st.sampled_from(["phi3", "phi", "llama", "mistral"]))
    kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    head_size = draw(st.sampled_from([8, 16, 24]))
    share = draw(st.sampled_from([0.5, 0.75, 1.0])) if layout.startswith("phi") else 1.0
    values = {
        "layout": layout,
        "hidden_size": kv_heads * group * head_size,
        "intermediate_size": draw(st.integers(5, 40)),
        "num_attention_heads": kv_heads * group,
        "num_key_value_heads": kv_heads,
        "partial_rotary_factor": share,
        "tie_word_embeddings": draw(st.booleans()),
        "sliding_window": draw(st.none() | st.integers(2, 20)),
    }
    if draw(st.booleans()):
        values |= tiny.longrope(int(head_size * share) // 2, draw(st.integers(4, 24)))
    return values


@settings(max_examples=40)
@given(configs(), st.integers(1, 12), st.integers(1, 28), st.integers(0, 9))
def test_drawn_configs_chunks_and_prompts(tmp_path_factory, values, chunk, length, spare):
    folder = tmp_path_factory.mktemp("drawn")
    reference = tiny.write_checkpoint(folder, **values)
    context = length + max(chunk, 4) + spare
    model = load(folder, prefill_ar_len=chunk, max_seq_len=context)
    assert_matches(model, reference, length, new_tokens=4)
    assert error(model, reference, context) < EXACT
