import json

import pytest
import tiny
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from phi_qnn.errors import PhiQnnError
from phi_qnn.quantize import texts
from phi_qnn.quantize.texts import read_prompt, read_token_ids
from phi_qnn.static_model.tokenizer import Tokenizer

PROSE = " \n = Café = \n\nThe tide 潮 came in,\u2028slowly.  \n"
CHAT = [{"role": "user", "content": "Hé"}, {"role": "assistant", "content": "Yes"}]
CHAT_TEXT = "<|user|>Hé<|end|><|assistant|>Yes<|end|>"
BLOCKS = [{"type": "text", "text": "H"}, {"type": "text", "text": "é"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny.write_tokenizer(folder)
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def read(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mes textes é")

    def read(name, content, count=1000):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tokenizer.decode(read_token_ids(folder / name, tokenizer, count))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_text_and_json_lines_read_the_same_however_they_were_saved(read, encoding, line_end):
    def saved(text):
        return text.replace("\n", line_end).encode(encoding)

    lines = [json.dumps(row, ensure_ascii=False) for row in ({"text": PROSE}, {"messages": CHAT})]
    assert read("a.txt", saved(PROSE)) == PROSE
    assert read("a.JSONL", saved("\n" + "\n\n".join(lines) + "\n \n")) == PROSE + CHAT_TEXT


@pytest.mark.parametrize(
    "value",
    [
        [{"files": [], "messages": CHAT}],
        {"messages": CHAT},
        CHAT,
        [CHAT],
        [{"text": ""}, {"messages": [{"role": "User", "content": BLOCKS}, CHAT[1]]}],
    ],
)
def test_each_form_of_a_chat_goes_through_the_template(read, value):
    assert read("chat.json", json.dumps(value, indent=2)) == CHAT_TEXT


def test_json_lines_may_have_the_json_suffix_and_other_keys(read):
    assert read("a.json", '{"text": "a", "id": 1}\n"b"\n{"text": "c"}') == "abc"


def test_a_prefix_has_the_ids_of_the_whole_text_even_with_long_tokens(tmp_path):
    text = "incomprehensibilities notwithstanding, counterrevolutionaries\n" * 400
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([text], show_progress=False)
    whole = tokenizers.Tokenizer.from_str(trained.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=whole).save_pretrained(tmp_path)
    (tmp_path / "a.txt").write_text(text)
    tokenizer, expected = Tokenizer(tmp_path), whole.encode(text).ids
    for count in [*range(1, 100), 1000, 10**6]:
        assert read_token_ids(tmp_path / "a.txt", tokenizer, count) == expected[:count]


def test_little_more_is_tokenized_than_is_asked_for(read, tokenizer, monkeypatch):
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **more: lengths.append(len(text)) or encode(text, **more)
    )
    long = "word " * 10**6
    assert read("a.txt", long, 9) == "word word"
    assert read("a.json", json.dumps([{"role": "user", "content": long}]), 5) == "<|user|>word"
    assert sum(lengths) < 2000


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.json", "[]", "holds no text"),
        ("a.txt", "café au lait".encode("cp1252"), "utf-8"),
        ("a.jsonl", '"a"\n\n{"text": oops}', "line 3"),
        ("a.jsonl", '"a"\n{"prompt": "b"}', "sample 2 .* text: Field required"),
        ("a.json", '[{"role": "user"}]', "content: Field required"),
        ("a.json", '[{"role": "user", "content": [{"type": "image"}]}]', "should be 'text'"),
        ("a.json", '"\\ud800"', "unicode"),
        pytest.param("a.json", "[" * 10**5, "recursion", id="nested"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, name, content, cause):
    with pytest.raises(PhiQnnError, match=cause):
        read(name, content)


def test_limits_and_missing_files_are_named(tokenizer, tmp_path):
    path = tmp_path / "a.txt"
    with pytest.raises(PhiQnnError, match="No such file"):
        read_token_ids(path, tokenizer, 1)
    with path.open("wb") as file:
        file.truncate(texts.MAX_TEXT_BYTES + 1)
    with pytest.raises(PhiQnnError, match="64 MiB"):
        read_token_ids(path, tokenizer, 1)
    for count in (0, texts.MAX_TEXT_TOKENS + 1):
        with pytest.raises(PhiQnnError, match="1 to 1,048,576"):
            read_token_ids(texts.HELD_OUT_SAMPLE, tokenizer, count)


def test_a_prompt_file_loses_its_mark_and_last_line_end(tmp_path):
    (tmp_path / "a.txt").write_bytes(" Hé\r\nyou \r\n".encode("utf-8-sig"))
    assert read_prompt(tmp_path / "a.txt") == " Hé\nyou "


def test_the_built_in_samples_read_to_their_ends_and_share_no_document(tokenizer):
    paths = texts.CALIBRATION_SAMPLE, texts.HELD_OUT_SAMPLE
    calibration, held_out = (len(read_token_ids(path, tokenizer, 10**6)) for path in paths)
    assert calibration > 30000 and held_out > 4000
    assert not set.intersection(*(set(path.read_bytes().splitlines()) for path in paths))


json_values = st.recursive(
    st.none() | st.integers() | st.text(st.characters(), max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["text", "messages", "role", "content", "type"]), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=300)
@given(st.sampled_from(["a.txt", "a.json"]), st.binary() | json_values.map(json.dumps))
def test_any_bytes_end_in_tokens_or_a_clear_error(read, name, content):
    try:
        assert read(name, content, 20)
    except PhiQnnError as error:
        assert name in str(error) and "\n" not in str(error)
