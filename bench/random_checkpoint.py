"""Write a checkpoint with a real config and random weights, a part at a time.

python bench/random_checkpoint.py CONFIG_JSON_OR_MODEL FOLDER [--layers N]
"""

import json
import shutil
from pathlib import Path

import torch
import typer
from safetensors.torch import save_file

from phi_qnn.static_model.hf_config import read_architecture
from phi_qnn.static_model.layouts import HEAD_TENSOR, stored_tensors
from phi_qnn.static_model.source import Source
from phi_qnn.static_model.tokenizer import Tokenizer


def write_random_checkpoint(
    config: str, folder: Path, layers: int | None = None, vocab_size: int | None = None
) -> None:
    """It gets SmolLM2's tokenizer, so the vocabulary must have at least 49152 tokens."""
    values = Source.find(config).config()
    values["num_hidden_layers"] = layers or values["num_hidden_layers"]
    values["vocab_size"] = vocab_size or values["vocab_size"]
    architecture = read_architecture(values)
    folder.mkdir(parents=True)
    for path in Tokenizer(Source.find("smollm2_135m").folder).files():
        if "config.json" not in path.name or path.name.startswith("tokenizer"):
            shutil.copyfile(path, folder / path.name)
    (folder / "config.json").write_text(json.dumps(values))
    torch.manual_seed(0)
    weight_map = {}
    for part in architecture.parts:
        tensors = {
            name: torch.empty(stored.shape, dtype=torch.bfloat16).normal_(
                float(name.endswith("norm.weight")), 0.02
            )
            for name, stored in stored_tensors(values["model_type"], architecture, part).items()
            if not (name == HEAD_TENSOR and architecture.tied_head)
        }
        save_file(tensors, folder / f"{part}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"{part}.safetensors")
    index = json.dumps({"metadata": {}, "weight_map": weight_map})
    (folder / "model.safetensors.index.json").write_text(index)


if __name__ == "__main__":
    typer.run(write_random_checkpoint)
