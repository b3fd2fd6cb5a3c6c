"""Token ids from the text files that calibrate and score a model."""

import json
import re
from collections.abc import Iterator
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, StringConstraints

from phi_qnn.configs.files import user_path
from phi_qnn.errors import PhiQnnError, explained
from phi_qnn.static_model.tokenizer import Message, Tokenizer

# Both samples are model-written, and mix their kinds of text so that a prefix is a fair sample.
CALIBRATION_SAMPLE = Path(__file__).parent / "samples" / "calibration.jsonl"
HELD_OUT_SAMPLE = Path(__file__).parent / "samples" / "held_out.jsonl"

MAX_TEXT_BYTES = 64 * 2**20
MAX_TEXT_TOKENS = 2**20
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

# Cutting a text can change the tokens just before the cut, so that many more are made and dropped.
_SPARE_TOKENS = 64
_NOT_BLANK = re.compile(r"\S")
_REMEDY = (
    'Give UTF-8 text, or a .json or .jsonl file of {"text": "..."} or '
    '{"messages": [{"role": "user", "content": "..."}]} samples.'
)

# With a constraint, pydantic also refuses halves of surrogate pairs, which no tokenizer takes.
_Text = Annotated[str, StringConstraints(max_length=MAX_TEXT_BYTES)]


class _Block(BaseModel):
    type: Literal["text"]
    text: _Text


def _joined(content: Any) -> Any:
    if isinstance(content, list):
        return "".join(_Block.model_validate(block).text for block in content)
    return content


class _Turn(BaseModel):
    role: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)]
    content: Annotated[_Text, BeforeValidator(_joined)]


class _Chat(BaseModel):
    messages: list[_Turn] = Field(min_length=1)


class _Document(BaseModel):
    text: _Text


def read_token_ids(path: Path, tokenizer: Tokenizer, count: int) -> list[int]:
    """The first `count` tokens of a file, or all if it has fewer. Samples follow one another."""
    if not 1 <= count <= MAX_TEXT_TOKENS:
        raise PhiQnnError(f"Cannot take {count} tokens of text. Ask for 1 to {MAX_TEXT_TOKENS:,}.")
    ids: list[int] = []
    with explained(f"Cannot read {path}", _REMEDY, OSError, ValueError, RecursionError):
        text = _read_text(path)
        is_json = path.suffix.lower() in JSON_SUFFIXES
        for sample in _samples(path, text) if is_json else [text]:
            ids += _first_tokens(sample, tokenizer, count - len(ids))
            if len(ids) == count:
                break
        if not ids:
            raise ValueError("it holds no text")
    return ids


def read_prompt(path: Path) -> str:
    """Without the line end that editors add."""
    with explained(f"Cannot read {path}", "Give a UTF-8 text file.", OSError, ValueError):
        return _read_text(path).rstrip("\n")


def _read_text(path: Path) -> str:
    with user_path(path).open("rb") as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise PhiQnnError(
            f"{path} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for a text. Only its "
            "beginning is used, so pass a copy of that."
        )
    return TextIOWrapper(BytesIO(content), json.detect_encoding(content)).read()


def _samples(path: Path, text: str) -> Iterator[str | list[Message]]:
    for number, sample in enumerate(_json_samples(text), 1):
        with explained(f"Cannot read sample {number} of {path}", _REMEDY, ValueError):
            if isinstance(sample, dict) and "messages" in sample:
                yield _Chat.model_validate(sample).model_dump()["messages"]
            else:
                fields = sample if isinstance(sample, dict) else {"text": sample}
                yield _Document.model_validate(fields).text


def _json_samples(text: str) -> Iterator[Any]:
    """Values are read one after another, since data sets give JSON Lines either suffix."""
    decoder, end = json.JSONDecoder(), 0
    while start := _NOT_BLANK.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        for sample in value if isinstance(value, list) and not _is_chat(value) else [value]:
            yield {"messages": sample} if _is_chat(sample) else sample


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(x, dict) and "role" in x for x in value[:1])


def _first_tokens(sample: str | list[Message], tokenizer: Tokenizer, count: int) -> list[int]:
    """Tokenize ever longer beginnings of a sample until one is enough."""
    contents = [sample] if isinstance(sample, str) else [turn["content"] for turn in sample]
    if isinstance(sample, str) and (not sample or sample.isspace()):
        return []
    length, characters = sum(map(len, contents)), 6 * (count + _SPARE_TOKENS)
    while True:
        if isinstance(sample, str):
            ids = tokenizer.encode(sample[:characters])
        else:
            ids = tokenizer.encode_chat(_cut(sample, characters), add_generation_prompt=False)
        if characters >= length or len(ids) >= count + _SPARE_TOKENS:
            return ids[:count]
        characters *= 2


def _cut(messages: list[Message], characters: int) -> list[Message]:
    kept = []
    for message in messages:
        if characters < 0:
            break
        kept.append(message | {"content": message["content"][:characters]})
        characters -= len(message["content"])
    return kept


def share_out(samples: list[list[int]], tokens: int) -> list[int]:
    """Up to `tokens` ids, equally many from each sample. The others make up for a short one."""
    taken: list[int] = []
    for done, sample in enumerate(sorted(samples, key=len)):
        taken += sample[: (tokens - len(taken)) // (len(samples) - done)]
    return taken
