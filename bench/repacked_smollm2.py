"""Check the fused phi3 layout on trained weights: SmolLM2, repacked, against transformers.

python bench/repacked_smollm2.py [--tokens N]
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
import typer
from safetensors.torch import save_file

import phi_qnn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Write a long story about a lighthouse keeper who finds a map."
FUSED = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
}


def save_as_phi3(model: Any, folder: Path) -> None:
    tensors = {name: tensor.detach() for name, tensor in model.named_parameters()}
    for layer in range(model.config.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        for fused, pieces in FUSED.items():
            matrices = [tensors.pop(f"{prefix}.{piece}.weight") for piece in pieces]
            tensors[f"{prefix}.{fused}.weight"] = torch.cat(matrices)
    save_file(tensors, folder / "model.safetensors")
    # Without a stop id, both sides generate the whole count.
    config = model.config.to_dict() | {"model_type": "phi3", "eos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))


def compare_greedy(tokens: int = 256) -> None:
    original = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_dict=False
    )
    original.generation_config.eos_token_id = None
    generated = original.generate(torch.tensor([ids]), max_new_tokens=tokens, do_sample=False)
    expected = generated[0, len(ids) :].tolist()
    with tempfile.TemporaryDirectory() as folder:
        save_as_phi3(original, Path(folder))
        model = phi_qnn.load(folder, on="float", max_seq_len=len(ids) + tokens + 32)
        ours = model.generate(ids, tokens).token_ids
    same = sum(a == b for a, b in zip(expected, ours))
    print(f"{same} of {tokens} greedy tokens equal transformers'")
    raise typer.Exit(int(same != tokens))


if __name__ == "__main__":
    typer.run(compare_greedy)
