"""The emulator against the simulator, through several prefill chunks and then decode steps.

python bench/emulator_agreement.py BUNDLE TEXT_FILE [--prompt-tokens 80] [--decode-tokens 8]
"""

import json
from pathlib import Path

import typer

import phi_qnn
from phi_qnn.quantize.divergence import kl_by_token
from phi_qnn.quantize.texts import read_token_ids


def main(bundle: Path, text: Path, prompt_tokens: int = 80, decode_tokens: int = 8) -> None:
    """With no prompt tokens, only the decode graph is loaded."""
    logits = {}
    for on in ("simulator", "emulator"):
        with phi_qnn.load(bundle, on) as model:
            ids = read_token_ids(text, model.tokenizer, prompt_tokens + decode_tokens)
            logits[on] = model.decoded_logits(ids, prompt_tokens)
        del model
    kl = kl_by_token(logits["simulator"], logits["emulator"])
    same = logits["simulator"].argmax(-1) == logits["emulator"].argmax(-1)
    figures = {
        "kl": kl,
        "prefill_kl": kl[:prompt_tokens],
        "decode_kl": kl[prompt_tokens:],
        "top1": same,
    }
    print(json.dumps({name: float(x.float().mean()) for name, x in figures.items() if len(x)}))


if __name__ == "__main__":
    typer.run(main)
