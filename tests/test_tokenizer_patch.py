"""The patched tokenizer against the original, in `tokenizers` and in ExecuTorch's C++ one."""

import copy
import json
import unicodedata

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pytorch_tokenizers import CppHFTokenizer
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from phi_qnn.errors import PhiQnnError
from phi_qnn.runner.device.id_tokenizer import STOP_PIECE, IdTokenizer
from phi_qnn.runner.tokenizer_patch import patch_tokenizer, write_patched_tokenizer, write_tokenizer
from phi_qnn.static_model.tokenizer import Tokenizer as CheckpointTokenizer

# Phi-4-mini's Split pattern.
LEAD, UPPER, LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = (
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}|\p{{N}}{{1,3}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["<|user|>", "<|end|>", "<|endoftext|>", "<|assistant|>"]
PHRASES = [
    *("Hello big world", "I'LL", "we've", "CamelCase", "1234567", "a/b//\n", " ", "   ", "\t"),
    *("\r\n", "\n\n", "naïve", "e\u0301", "Привет", "你好，世界", "مرحبا", "👩‍💻", "$()", "\u00a0"),
]

# Regex engines follow different Unicode versions, so they agree on long-assigned characters only.
characters = st.characters(exclude_categories=["Cs", "Cn"]).filter(
    lambda c: unicodedata.ucd_3_2_0.category(c) == unicodedata.category(c)
)
texts = st.lists(st.sampled_from(PHRASES + SPECIAL) | st.text(characters), max_size=8).map("".join)


def content(tokenizer):
    return json.loads(tokenizer.to_str())


def in_hugging_face(json_content):
    return Tokenizer.from_str(json.dumps(json_content))


def in_cpp(folder):
    tokenizer = CppHFTokenizer()
    tokenizer.load(str(folder))
    return tokenizer


def with_pre_tokenizer(pre_tokenizer):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer


def pieces(tokenizer, text):
    return [piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


def save_checkpoint_tokenizer(tokenizer, folder):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return CheckpointTokenizer(folder)


@pytest.fixture(scope="module")
def phi_4(tmp_path_factory):
    """Merges are learnt without the Split, so a wrong split shows as other ids."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = with_pre_tokenizer(byte_level)
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([a + b for a in PHRASES for b in PHRASES], trainer)
    tokenizer.add_special_tokens(SPECIAL)
    split = pre_tokenizers.Split(Regex(O200K), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    original, patched = tmp_path_factory.mktemp("original"), tmp_path_factory.mktemp("patched")
    checkpoint = save_checkpoint_tokenizer(tokenizer, original)
    before = (original / "tokenizer.json").read_bytes()
    write_patched_tokenizer(checkpoint, patched)
    assert (original / "tokenizer.json").read_bytes() == before
    python = Tokenizer.from_file(str(patched / "tokenizer.json"))
    return tokenizer, python, in_cpp(original), in_cpp(patched)


def test_phi_4_minis_split_becomes_isolated(phi_4):
    split = content(phi_4[1])["pre_tokenizer"]["pretokenizers"][0]
    assert (split["behavior"], split["invert"]) == ("Isolated", False)


@settings(max_examples=500)
@given(texts)
@example("I'LL pay   1234567 €\r\n\n  <|end|> ok ")
def test_original_and_patched_give_the_same_ids_in_python_and_cpp(phi_4, text):
    original, patched, cpp_original, cpp_patched = phi_4
    expected = original.encode(text).ids
    assert patched.encode(text).ids == expected
    assert cpp_original.encode(text, 0, 0) == expected
    assert cpp_patched.encode(text, 0, 0) == expected


def test_cpp_finds_the_end_of_text_among_several_end_tokens(phi_4):
    assert phi_4[3].eos_tok() == phi_4[0].token_to_id("<|endoftext|>") != 0


def test_a_split_is_mended_wherever_it_stands():
    split = pre_tokenizers.Split(Regex(r"\s+|\S+"), "removed", invert=True)
    original = content(
        with_pre_tokenizer(pre_tokenizers.Sequence([pre_tokenizers.Digits(), split]))
    )
    stages = original["pre_tokenizer"]["pretokenizers"]
    stages.append({"type": "Sequence", "pretokenizers": [dict(stages[1])]})
    untouched = copy.deepcopy(original)
    patched = patch_tokenizer(original)
    assert original == untouched
    assert '"invert": true' not in json.dumps(patched)
    assert pieces(in_hugging_face(patched), "a1 b") == ["a", "1", " ", "b"]


@pytest.mark.parametrize("pattern", [Regex("a+b?"), Regex("[ab]"), Regex(r"[\s\S]"), "a"])
@pytest.mark.parametrize(
    "behavior", ["isolated", "contiguous", "merged_with_previous", "merged_with_next"]
)
def test_other_inverted_splits_keep_their_meaning(pattern, behavior):
    original = with_pre_tokenizer(pre_tokenizers.Split(pattern, behavior, invert=True))
    patched = in_hugging_face(patch_tokenizer(content(original)))
    assert content(patched)["pre_tokenizer"]["invert"] is False

    @settings(max_examples=40)
    @given(st.text("ab c"))
    def same_pieces(text):
        assert pieces(patched, text) == pieces(original, text)

    same_pieces()


@pytest.mark.parametrize("pattern", [Regex(r"\w+"), Regex("[^語]"), "a"])
def test_a_split_that_drops_text_has_no_equivalent(pattern):
    original = with_pre_tokenizer(pre_tokenizers.Split(pattern, "removed", invert=True))
    with pytest.raises(PhiQnnError, match="no equivalent"):
        patch_tokenizer(content(original))


def test_a_behaviour_that_cpp_lacks_is_reported(capsys):
    original = with_pre_tokenizer(pre_tokenizers.Split("a", "merged_with_previous", invert=True))
    patch_tokenizer(content(original))
    assert "MergedWithNext" in capsys.readouterr().err


def phi_3(form):
    learner = with_pre_tokenizer(pre_tokenizers.Metaspace())
    learner.train_from_iterator(["Hello big world"], trainers.BpeTrainer(show_progress=False))
    model = content(learner)["model"]
    words = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab = {word: index for index, word in enumerate(words)}
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    if form == "published":
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(spaces)
    elif form == "saved by transformers":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.Metaspace(),
            decoders.Metaspace(),
        )
    return tokenizer


@pytest.mark.parametrize("form", ["published", "saved by transformers", "split at spaces"])
def test_phi_3_keeps_its_spaces_token_by_token(form, tmp_path):
    original = phi_3(form)
    write_patched_tokenizer(save_checkpoint_tokenizer(original, tmp_path), tmp_path / "patched")
    cpp = in_cpp(tmp_path / "patched")
    for text in ("Hello  big\nwörld 😀", "Hello big world"):
        ids = original.encode(text).ids
        assert cpp.encode(text, 0, 0) == ids
    assert "".join(map(cpp.decode, ids)) == " Hello big world"
    assert cpp.eos_tok() == original.token_to_id("<|endoftext|>")


def test_without_the_patch_cpp_runs_phi_3s_words_together(tmp_path):
    original = phi_3("published")
    write_tokenizer(tmp_path, content(original), {})
    ids = original.encode("Hello big world").ids
    assert "".join(map(in_cpp(tmp_path).decode, ids)) == "Hellobigworld"


def test_the_id_tokenizer_gives_back_every_id_and_names_the_likeliest_stops(tmp_path):
    original = phi_3("published")
    checkpoint = save_checkpoint_tokenizer(original, tmp_path)
    user, end, end_of_text, assistant = map(original.token_to_id, SPECIAL)
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [user + 9, assistant, end]})
    )
    (tmp_path / "chat_template.jinja").write_text(
        "<|user|>{{ messages[0].content }}<|end|><|assistant|>"
    )
    # The logits are wider than the tokenizer, as Phi's are.
    every_id = list(range(original.get_vocab_size() + 20))
    ids = IdTokenizer.standing_in_for(checkpoint, len(every_id))
    ids.write(tmp_path / "ids")
    cpp = in_cpp(tmp_path / "ids")
    assert ids.read("".join(map(cpp.decode, every_id))) == every_id
    assert (cpp.encode(STOP_PIECE, 0, 0), cpp.eos_tok()) == ([end], end_of_text)


def test_the_id_tokenizer_of_a_model_without_stop_ids_never_stops(tmp_path):
    IdTokenizer.standing_in_for(CheckpointTokenizer(tmp_path), 10).write(tmp_path / "ids")
    cpp = in_cpp(tmp_path / "ids")
    assert min(*cpp.encode(STOP_PIECE, 0, 0), cpp.eos_tok()) >= 10
