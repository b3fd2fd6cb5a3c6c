"""A copy of a tokenizer that ExecuTorch's C++ tokenizer reads as Hugging Face's does."""

import copy
import itertools
import json
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Regex
from tokenizers.normalizers import Replace

from phi_qnn.configs.files import read_mapping
from phi_qnn.errors import PhiQnnError
from phi_qnn.static_model.tokenizer import MAX_FILE_BYTES, Tokenizer

Json = dict[str, Any]


# What a behaviour becomes when matches and gaps change places. Removed has no such twin.
_MIRRORED = {
    "Isolated": "Isolated",
    "Contiguous": "Contiguous",
    "MergedWithPrevious": "MergedWithNext",
    "MergedWithNext": "MergedWithPrevious",
}
_UNKNOWN_TO_CPP = ("Contiguous", "MergedWithNext")


def write_patched_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    original = {path.name: path for path in tokenizer.files()}.get("tokenizer.json")
    if original:
        content = read_mapping(original, MAX_FILE_BYTES)
    else:
        content = json.loads(tokenizer.pretrained.backend_tokenizer.to_str())
    roles = {role: getattr(tokenizer.pretrained, role) for role in ("bos_token", "eos_token")}
    config = {role: token for role, token in roles.items() if token}
    write_tokenizer(folder, patch_tokenizer(content), config)


def write_tokenizer(folder: Path, content: Json, config: Json) -> None:
    """The runner needs the folder: from a bare tokenizer.json it takes id 0 as end of text."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in (("tokenizer.json", content), ("tokenizer_config.json", config)):
        (folder / name).write_text(json.dumps(data, ensure_ascii=False), encoding="utf-8")


def patch_tokenizer(original: Json) -> Json:
    """The content of a tokenizer.json, mended. The argument is left as it is."""
    stages = ("normalizer", "pre_tokenizer", "decoder")
    patched = original | {key: copy.deepcopy(original.get(key)) for key in stages}
    _spell_out_metaspace(patched)
    for stage in _stages(patched["pre_tokenizer"]):
        if stage["type"] == "Split":
            _mend_split(stage)
    decoders = [new for old in _stages(patched["decoder"]) for new in _token_decoders(old)]
    patched["decoder"] = _sequence("decoders", decoders)
    return patched


def _stages(stage: Json | None) -> Iterator[Json]:
    """The stages in their order, out of sequences nested to any depth."""
    if stage and stage["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "decoders"):
            for inner in stage.get(key, []):
                yield from _stages(inner)
    elif stage:
        yield stage


def _sequence(key: str, stages: list[Json]) -> Json | None:
    return {"type": "Sequence", key: stages} if len(stages) > 1 else next(iter(stages), None)


def _mend_split(split: Json) -> None:
    if split.get("invert"):
        behavior = split["behavior"]
        if behavior != "Contiguous" and _leaves_no_gaps(split["pattern"]):
            behavior = "Isolated"
        if behavior not in _MIRRORED:
            raise PhiQnnError(
                f"The tokenizer's Split on {json.dumps(split['pattern'])[:200]} is inverted and "
                "drops the text that it does not match, which has no equivalent without `invert`. "
                "Tokenize on the host, as `phi-qnn run --on device` does."
            )
        split.update(invert=False, behavior=_MIRRORED[behavior])
    if split["behavior"] in _UNKNOWN_TO_CPP:
        print(
            f"The tokenizer's Split behaviour {split['behavior']} has no equivalent in "
            "ExecuTorch's C++ tokenizer. Tokenize on the host, as `phi-qnn run --on device` does.",
            file=sys.stderr,
        )


def _leaves_no_gaps(pattern: Json) -> bool:
    """Whether the matches take up every probe: all characters, and their kinds in short rows."""
    if "Regex" not in pattern:
        return False
    characters = map(chr, range(sys.maxunicode + 1))
    assigned = "".join(c for c in characters if unicodedata.category(c) not in ("Cn", "Co", "Cs"))
    kinds = "aA1 \t\r\n'./_\u0301\u4e2d\u00a0\ue000\u0378"
    rows = ("".join(row) for size in (1, 2, 3) for row in itertools.product(kinds, repeat=size))
    # Tokenizers' own engine, since regex dialects differ. It is slow on long texts.
    gaps = Replace(Regex(pattern["Regex"]), "").normalize_str
    pieces = (assigned[start : start + 256] for start in range(0, len(assigned), 256))
    return not any(map(gaps, itertools.chain(rows, pieces)))


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _spell_out_metaspace(tokenizer: Json) -> None:
    """C++ has no Metaspace, so go back to the normalizers that Phi-3 was published with."""
    stages = list(_stages(tokenizer["pre_tokenizer"]))
    if not any(stage["type"] == "Metaspace" for stage in stages):
        return
    normalizers, kept = list(_stages(tokenizer["normalizer"])), []
    for stage in stages:
        if stage["type"] != "Metaspace":
            kept.append(stage)
            continue
        mark = stage["replacement"]
        if stage.get("add_prefix_space", True) and stage.get("prepend_scheme") != "never":
            normalizers.append({"type": "Prepend", "prepend": mark})
        normalizers.append(_replace(" ", mark))
        if stage.get("split", True):
            code = f"\\x{{{ord(mark):x}}}"
            words = {"Regex": f"{code}?[^{code}]+|{code}"}
            kept.append(
                {"type": "Split", "pattern": words, "behavior": "Isolated", "invert": False}
            )
    tokenizer["normalizer"] = _sequence("normalizers", normalizers)
    tokenizer["pre_tokenizer"] = _sequence("pretokenizers", kept)


def _token_decoders(decoder: Json) -> list[Json]:
    """The runner decodes one token at a time, so what trims a text would trim every word."""
    if decoder["type"] == "Metaspace":
        return [_replace(decoder["replacement"], " ")]
    return [] if decoder["type"] == "Strip" else [decoder]
