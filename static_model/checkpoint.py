"""A checkpoint's weights, read one part at a time and all accounted for."""

import os
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from phi_qnn.configs.files import read_mapping
from phi_qnn.errors import BrokenModelError, PhiQnnError, explained
from phi_qnn.static_model.hf_config import read_architecture
from phi_qnn.static_model.layouts import EMBEDDING_TENSOR, HEAD_TENSOR, stored_tensors
from phi_qnn.static_model.source import Source

Weights = dict[str, torch.Tensor]

_RESTORE = "Download or save the checkpoint again."
_WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
# Buffers that older releases of transformers saved, and that the config fixes anyway.
_DERIVED = ("rotary_emb.inv_freq",)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class _Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.folder = source.folder
        self.config = source.config()
        self.architecture = read_architecture(self.config)

    @classmethod
    def open(cls, model: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        """Reads the config only. Weights are downloaded and checked when first needed."""
        return cls(Source.find(model, revision))

    def weight_files(self) -> list[Path]:
        return sorted({entry.file for entry in self._entries.values()})

    def read(self, name: str) -> torch.Tensor:
        """A float32 copy of the tensor that transformers knows by this name."""
        name = self._stored_name(name, self._entries)
        # Mapping the file anew for each tensor keeps its pages from piling up in this process.
        with _mapped(self._entries[name].file) as (_, get):
            tensor = get(name).to(torch.float32, copy=True).contiguous()
        if not tensor.sum().isfinite():
            raise BrokenModelError(f"Tensor {name} holds NaN or infinite values. {_RESTORE}")
        return tensor

    def weights(self, part: str) -> Weights:
        """A part's tensors under the decoder's names, with fused projections cut apart.

        The attention scores' scale is folded into whatever makes the queries last.
        """
        weights: Weights = {}
        for name, stored in stored_tensors(self.layout, self.architecture, part).items():
            weights |= zip(stored.rows, self.read(name).split(list(stored.rows.values())))
        last = "q_norm." if self.architecture.qk_norm else "q."
        for name, tensor in weights.items():
            if name.startswith(last):
                tensor *= self.architecture.head_size**-0.5
        return weights

    @property
    def layout(self) -> str:
        return self.config["model_type"]

    def _stored_name(self, name: str, entries: dict[str, _Entry]) -> str:
        twins = {HEAD_TENSOR: EMBEDDING_TENSOR, EMBEDDING_TENSOR: HEAD_TENSOR}
        tied = self.architecture.tied_head and name not in entries and twins.get(name) in entries
        return twins[name] if tied else name

    @cached_property
    def _entries(self) -> dict[str, _Entry]:
        entries = {}
        for file in self._find_files():
            with _mapped(file) as (names, get):
                for name, tensor in zip(names, map(get, names)):
                    entries[name] = _Entry(file, tuple(tensor.shape), tensor.dtype)
        self._check(entries)
        return entries

    def _find_files(self) -> list[Path]:
        stated = self.config.get("transformers_weights")
        names = [str(stated)] if stated else _WEIGHT_FILES
        # Files that are here already come first, so that a cached model needs no network.
        present = self.source.file_names()
        for name in sorted(names, key=lambda name: name not in present):
            if path := self.source.fetch(name):
                return self._fetch_shards(path) if name.endswith(".index.json") else [path]
        raise PhiQnnError(
            f"{self.source.name} has no weights: none of {', '.join(names)}. Give the folder of a "
            "full checkpoint, and use the original in place of a GGUF file."
        )

    def _fetch_shards(self, index: Path) -> list[Path]:
        with explained(f"{index} is damaged", _RESTORE, KeyError, AttributeError):
            names = sorted(set(map(str, read_mapping(index)["weight_map"].values())))
        return [self._fetch_shard(name) for name in names]

    def _fetch_shard(self, name: str) -> Path:
        if path := self.source.fetch(name):
            return path
        raise PhiQnnError(f"{self.source.name} lacks its weight file {name}. {_RESTORE}")

    def _check(self, entries: dict[str, _Entry]) -> None:
        for name, entry in entries.items():
            if entry.dtype not in _FLOATS:
                raise PhiQnnError(
                    f"Tensor {name} is {entry.dtype}, so the checkpoint is already quantized. "
                    "Use the original bf16, fp16 or fp32 model."
                )
        unplaced = {name for name in entries if not name.endswith(_DERIVED)}
        for part in self.architecture.parts:
            for name, stored in stored_tensors(self.layout, self.architecture, part).items():
                name = self._stored_name(name, entries)
                if name not in entries:
                    raise PhiQnnError(f"Tensor {name} is missing from the checkpoint. {_RESTORE}")
                if entries[name].shape != stored.shape:
                    raise PhiQnnError(
                        f"Tensor {name} has shape {entries[name].shape}, but config.json implies "
                        f"{stored.shape}. Use the config that was saved with these weights."
                    )
                unplaced.discard(name)
        if unplaced:
            raise PhiQnnError(
                f"The checkpoint has {len(unplaced)} tensors that its config has no place for, "
                f"such as {min(unplaced)}. Merge any adapter first, and use the config that was "
                "saved with these weights."
            )


@contextmanager
def _mapped(file: Path) -> Iterator[tuple[list[str], Callable[[str], torch.Tensor]]]:
    """A file's names, and a getter of tensors backed by its pages. No code in a pickle runs."""
    with explained(f"Cannot read the weights in {file}", _RESTORE, Exception):
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as opened:
                yield opened.keys(), opened.get_tensor
        else:
            tensors = _unpickled(file)
            yield list(tensors), tensors.__getitem__


def _unpickled(file: Path) -> Weights:
    try:
        return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        # torch's own message advises letting the file's code run.
        raise ValueError("it is damaged, or holds more than plain tensors") from error
