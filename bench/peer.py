"""Drives the peer: the Qualcomm LLM exporter inside the executorch wheel.

`export_speed.py` runs each command in a process of its own, and times only `export`.
"""

import importlib
import json
import runpy
import sys
import time
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import torch
import typer
from transformers import AutoModelForCausalLM

from phi_qnn.configs.shape import Shape
from phi_qnn.quantize.divergence import kl_by_token
from phi_qnn.quantize.texts import read_token_ids
from phi_qnn.static_model.architecture import EMBEDDING, HEAD
from phi_qnn.static_model.checkpoint import Checkpoint
from phi_qnn.static_model.source import Source
from phi_qnn.static_model.tokenizer import Tokenizer
from phi_qnn.static_model.windows import cut_windows

PACKAGE = "executorch.examples.qualcomm.oss_scripts.llama"
# The peer takes other sizes under this name, but always this model's tokenizer.
PRESET = "smollm2_135m"
TOKENS = 4096
SHAPE = Shape()
META_NAMES = {
    EMBEDDING: "tok_embeddings",
    HEAD: "output",
    "final_norm": "norm",
    "attention_norm": "attention_norm",
    "mlp_norm": "ffn_norm",
    **{name: f"attention.w{name}" for name in "qkvo"},
    **{name: f"feed_forward.w{n}" for n, name in enumerate(("gate", "down", "up"), 1)},
}

app = typer.Typer()


def windows_of(text: Path) -> torch.Tensor:
    tokenizer = Tokenizer(Source.find(PRESET).folder)
    return cut_windows(read_token_ids(text, tokenizer, TOKENS), SHAPE.max_seq_len)


@app.command()
def convert(model: str, folder: Path) -> None:
    """Save a checkpoint in Meta's format, which is the one that the peer reads."""
    checkpoint = Checkpoint.open(model)
    architecture, state = checkpoint.architecture, {}
    size = architecture.head_size
    partial = architecture.rope.size < size
    for part in architecture.parts:
        prefix = f"{part}." if part in architecture.blocks else ""
        for name, tensor in checkpoint.weights(part).items():
            module = name.removesuffix(".weight")
            if module == "q":
                tensor = tensor * size**0.5  # Checkpoint folds the scores' scale in
            if module in ("q", "k"):  # Meta's rotary pairs are neighbours
                tensor = tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
            state[f"{prefix}{META_NAMES[module]}.weight"] = tensor.bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / "weights.pth")
    sizes = {
        "n_layers": architecture.layers,
        "n_heads": architecture.heads,
        "n_kv_heads": architecture.kv_heads,
        "dim": architecture.hidden_size,
        "hidden_dim": architecture.intermediate_size,
        "vocab_size": architecture.vocab_size,
        "norm_eps": architecture.norm_eps,
        "rope_theta": architecture.rope.theta,
        "partial_rotary_factor": architecture.rope.size / size,
        "use_hf_rope": partial,
    }
    (folder / "sizes.json").write_text(json.dumps(sizes))


@app.command()
def export(folder: Path, calib: Path) -> None:
    """The peer's 16a8w export as shipped, but calibrated on our text."""
    # It imports torchtune only for other models, and torchtune cannot be installed beside it.
    for module in ("", ".training", ".models", ".models.convert_weights"):
        name = f"torchtune{module}"
        sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))
    samples = windows_of(calib).tolist()
    builders = importlib.import_module(f"{PACKAGE}.dataset.builders")
    builders.collect_lm_eval_tokens = lambda *args, **kwargs: samples
    flags = {
        "decoder_model": PRESET,
        "checkpoint": folder / "weights.pth",
        "params": folder / "sizes.json",
        "artifact": folder,
        "build_folder": folder,
        "soc_model": "SM8750",
        "calib_tasks": "wikitext",
        "prompt": "none",
    } | SHAPE.model_dump(exclude_none=True)
    sys.argv[1:] = ["--compile_only", *(f"--{flag}={value}" for flag, value in flags.items())]
    runpy.run_module(f"{PACKAGE}.llama", run_name="__main__")


@app.command()
@torch.no_grad()
def score(model: str, folder: Path, text: Path) -> None:
    """Print the KL of the peer's own quantize-dequantize model, and its time for the text."""
    importlib.import_module("executorch.backends.qualcomm.quantizer.quantizer")  # its custom ops
    simulator = torch.export.load(folder / "decode_qdq.pt2").module()
    inputs = [node.meta.get("val") for node in simulator.graph.find_nodes(op="placeholder")]
    caches = [torch.zeros(value.shape) for value in inputs[3:]]
    positions = torch.arange(SHAPE.max_seq_len, dtype=torch.int32)
    mask = (positions > positions[:, None])[None, None] * -255.0
    windows, kept = windows_of(text), slice(SHAPE.max_prompt_tokens)
    start = time.perf_counter()
    logits = [simulator(ids[None].int(), mask, positions[None], *caches)[0][0] for ids in windows]
    seconds = time.perf_counter() - start
    original = AutoModelForCausalLM.from_pretrained(Source.find(model).folder, dtype=torch.float32)
    kl = [
        kl_by_token(original(ids[None, kept]).logits[0], rows[kept])
        for ids, rows in zip(windows, logits)
    ]
    print(json.dumps({"kl": float(torch.cat(kl).mean()), "scoring_seconds": seconds}))


if __name__ == "__main__":
    app()
