"""Whatever a config, a recipe or a manifest holds, reading it ends in a result or a refusal."""

import copy
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import phi_qnn
from phi_qnn.configs.recipe import load_recipe
from phi_qnn.export.manifest import digest_of

FORMAT_1 = Path(__file__).parent / "fixtures" / "bundle-format-1"
MANIFEST = json.loads((FORMAT_1 / "manifest.json").read_text())
del MANIFEST["checksum"]
CONFIG = {"model_type": "phi3", "head_dim": 16, "sliding_window": 32, "hidden_act": "silu"}
CONFIG |= {"rope_theta": 1e4, "partial_rotary_factor": 1.0, "layer_types": None}
CONFIG |= tiny.SIZES | tiny.longrope()
RECIPE = load_recipe("16a4w_block").model_dump(mode="json") | {"overrides": {"head": {"bits": 8}}}

WORDS = ["phi", "llama", "mistral", "linear", "yarn", "kv", "lookahead", "*", "[", "..", "\ud800"]
NUMBERS = [-1, 0, 1, 2, 3, 4, 8, 16, 0.5, 2**31, 10**400, 1e308, float("nan"), float("inf")]
VALUES = st.recursive(
    st.sampled_from([None, True, False, *NUMBERS, *WORDS]) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)
MANY = settings(max_examples=200)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(min(len(value), 2)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@st.composite
def with_other_values(draw, original):
    result = copy.deepcopy(original)
    for _ in range(draw(st.integers(1, 2))):
        options = list(places(result))
        holder, key = options[draw(st.integers(0, len(options) - 1))]
        if draw(st.integers(0, 4)):
            holder[key] = draw(VALUES)
        else:
            del holder[key]
    return result


@st.composite
def with_other_bytes(draw, original):
    text = json.dumps(original, indent=1).encode()
    start = draw(st.integers(0, len(text)))
    syntax = [
        b"[\n" * 3000,
        b"&a [*a]",
        b"!!binary ",
        b"!!set ",
        b"? ",
        b"<<: ",
        b"2020-13-01",
        b"\n-",
    ]
    inserted = draw(st.binary(max_size=4) | st.sampled_from(syntax))
    return text[:start] + inserted + text[start + draw(st.sampled_from([0, 1, 9, 9999])) :]


def files(original, finish=lambda values: values):
    edited = with_other_values(original).map(lambda values: json.dumps(finish(values)).encode())
    return edited | with_other_bytes(finish(original))


def sealed(values):
    return values | {"checksum": digest_of(values)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@pytest.fixture(scope="module")
def copied_bundle(folder):
    return shutil.copytree(FORMAT_1, folder / "bundle")


def test_the_originals_are_valid(checkpoint, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "recipe.yaml").write_text(json.dumps(RECIPE))
    assert phi_qnn.plan(tmp_path).file_bytes > 0
    assert phi_qnn.plan(checkpoint, ptq=tmp_path / "recipe.yaml").file_bytes > 0


@MANY
@given(content=files(CONFIG))
def test_any_config(folder, content):
    (folder / "config.json").write_bytes(content)
    with suppress(phi_qnn.PhiQnnError):
        assert phi_qnn.plan(folder).file_bytes > 0


@MANY
@given(content=files(RECIPE))
def test_any_recipe(folder, content):
    (folder / "recipe.yaml").write_bytes(content)
    with suppress(phi_qnn.PhiQnnError):
        assert load_recipe(folder / "recipe.yaml").format_of("layers.0.q").bits in (4, 8)


@MANY
@given(content=files(MANIFEST, sealed))
def test_any_manifest(copied_bundle, content):
    (copied_bundle / "manifest.json").write_bytes(content)
    with suppress(phi_qnn.PhiQnnError):
        assert phi_qnn.Bundle.open(copied_bundle).programs()[0].is_file()
        assert phi_qnn.plan(copied_bundle).file_bytes > 0


def test_a_recipe_may_use_aliases_but_not_to_multiply_itself(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("weights: &small {bits: 4}\nhead: *small")
    assert load_recipe(path).head.bits == 4
    doublings = "".join(f"\nk{i + 1}: &k{i + 1} {{<<: [*k{i}, *k{i}]}}" for i in range(20))
    path.write_text("k0: &k0 {bits: 4}" + doublings)
    with pytest.raises(phi_qnn.PhiQnnError, match="limit of 50,000 values"):
        load_recipe(path)
