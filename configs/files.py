"""Reading the small data files that describe a model, a recipe or a bundle."""

import json
import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict
from ruamel.yaml import YAML, MappingNode, SequenceNode, YAMLError

from phi_qnn.errors import PhiQnnError, explained

DATA = Path(__file__).parent
MAX_DATA_BYTES = 16 * 2**20
MAX_YAML_VALUES = 50_000


class Record(BaseModel):
    """Immutable data that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def user_path(path: str | os.PathLike[str]) -> Path:
    """As in a shell, a `~name` that is nobody's home stays as it is. pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_mapping(path: Path, limit: int = MAX_DATA_BYTES) -> dict[str, Any]:
    """The keys and values of a JSON or YAML file. Both parsers detect the text's encoding."""
    faults = (OSError, ValueError, TypeError, RecursionError, YAMLError)
    with explained(f"Cannot read {path}", "Correct or restore that file.", *faults):
        if not path.is_file():
            raise FileNotFoundError("there is no such file")
        if path.stat().st_size > limit:
            raise ValueError(f"it is over the limit of {limit:,} bytes")
        parse = json.loads if path.suffix.lower() == ".json" else _parse_yaml
        content = parse(path.read_bytes())
    if not isinstance(content, dict):
        raise PhiQnnError(f"{path} does not hold keys and values. Correct or restore that file.")
    return content


def _parse_yaml(content: bytes) -> Any:
    """Unlike PyYAML, this parser refuses a key that is given twice."""
    # Aliases of aliases make a small file stand for an enormous one.
    values = _expanded(YAML(typ="safe", pure=True).compose(content))
    if any(islice(values, MAX_YAML_VALUES, None)):
        raise ValueError(f"it is over the limit of {MAX_YAML_VALUES:,} values")
    return YAML(typ="safe", pure=True).load(content)


def _expanded(node: Any) -> Iterator[Any]:
    yield node
    if isinstance(node, MappingNode | SequenceNode):
        for child in chain(*node.value) if isinstance(node, MappingNode) else node.value:
            yield from _expanded(child)


def inside(folder: Path, name: str) -> Path:
    """The path of a file that an untrusted index names, which must not lead out of `folder`."""
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise PhiQnnError(f"{folder} names {name!r}, a path outside itself. Get a clean copy.")
    homes = [root := folder.resolve()]
    if root.match("models--*/snapshots/*"):
        # The Hugging Face cache links to the model's blobs, and on to those that models share.
        homes += [root.parents[1] / "blobs", root.parents[2] / "blobs"]
    target = Path(os.path.realpath(folder / name))
    if not any(map(target.is_relative_to, homes)):
        raise PhiQnnError(
            f"{folder / name} is a link that leads outside its folder. "
            "Replace the link with a copy of the file."
        )
    return folder / name
