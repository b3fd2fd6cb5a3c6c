"""Finding a model's files, from a local folder, a preset or a hub id."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from phi_qnn.configs.files import DATA, inside, read_mapping, user_path
from phi_qnn.errors import PhiQnnError, explained

TOKENIZER_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)


@dataclass(frozen=True)
class Source:
    """A local folder or config file, or one commit of a hub model."""

    name: str
    folder: Path
    revision: str | None = None
    config_name: str = "config.json"

    @classmethod
    def find(cls, model: str | os.PathLike[str], revision: str | None = None) -> "Source":
        """Downloads the configs and the tokenizer, but no weights."""
        name = os.fspath(model)
        path = user_path(name)
        presets = read_mapping(DATA / "presets.yaml")
        preset = presets.get(name.strip().lower().replace("-", "_").replace(".", "_"))
        if path.suffix.lower() == ".gguf":
            raise _no_config(name, [name.lower()])
        # A folder that is named like a preset, and has no config, is no checkpoint.
        if path.is_dir() and not (preset and not (path / "config.json").exists()):
            return cls(str(path.resolve()), path.resolve())
        if path.is_file():
            return cls(str(path.absolute()), path.absolute().parent, config_name=path.name)
        name = preset or name.strip()
        if name.count("/") != 1 or name.startswith((".", "/", "~")):
            raise PhiQnnError(
                f"There is no folder or preset named {name!r}. Give a checkpoint folder, a Hugging "
                f"Face id such as microsoft/phi-1_5, or one of {', '.join(presets)}."
            )
        # Its bars would show for cached files too. Those of the weights' downloads stay.
        with _hub_errors(name), disable_progress_bars():
            folder = huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=[*TOKENIZER_FILES, "adapter_config.json"]
            )
        return cls(name, Path(folder), Path(folder).name)

    def config(self) -> dict[str, Any]:
        # transformers would apply such an adapter, so the weights beside it are not the model.
        if "adapter_config.json" in self.file_names():
            raise PhiQnnError(
                f"{self.name} holds an adapter. Merge it into its base model (PEFT's "
                "merge_and_unload, then save_pretrained) and use that folder. If the weights "
                "here are merged already, use a copy without adapter_config.json."
            )
        if not (self.folder / self.config_name).exists():
            raise _no_config(self.name, self.file_names())
        return read_mapping(inside(self.folder, self.config_name))

    def file_names(self) -> list[str]:
        return [path.name for path in self.folder.glob("*")]

    def fetch(self, name: str) -> Path | None:
        """A file of the model, downloaded if need be; None if the model has no such file."""
        path = inside(self.folder, name)
        if self.revision and not path.exists():
            with _hub_errors(self.name):
                try:
                    huggingface_hub.hf_hub_download(self.name, name, revision=self.revision)
                except errors.RemoteEntryNotFoundError:
                    return None
        return path if path.is_file() else None


def _no_config(name: str, files: list[str]) -> PhiQnnError:
    if any(file.lower().endswith("gguf") for file in [name, *files]):
        return PhiQnnError(
            f"{name} is a GGUF model, which cannot be read. "
            "Use the original Hugging Face checkpoint, in safetensors."
        )
    return PhiQnnError(f"{name} has no config.json. Give the folder that save_pretrained wrote.")


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    remedy = "Check the name, the network connection and the free disk space, or give a folder."
    # A download that breaks off raises whatever its transport does.
    with explained(f"Cannot get {name} from Hugging Face", remedy, Exception):
        try:
            yield
        except errors.GatedRepoError as error:
            raise PhiQnnError(
                f"{name} is a gated model. Accept its terms on huggingface.co, "
                "then run `hf auth login`."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise PhiQnnError(
                f"There is no folder, and on Hugging Face no model named {name}. Check the "
                "spelling; for a private model, run `hf auth login`."
            ) from error
