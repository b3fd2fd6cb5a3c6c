"""Decoding speed of the simulator, beside transformers in float32.

python bench/generation_speed.py BUNDLE
"""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM

import phi_qnn
from phi_qnn.static_model.source import Source

PROMPT = "Write a long story about a lighthouse keeper and the sea."


def tokens_per_second(generate: Callable[[], int]) -> float:
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        rates.append(generate() / (time.perf_counter() - start))
    return statistics.median(rates)


def main(bundle: Path, tokens: int = 64) -> None:
    ours = phi_qnn.load(bundle)
    ids = ours.encode(PROMPT)
    folder = Source.find(phi_qnn.Bundle.open(bundle).manifest.source.name).folder
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def with_transformers() -> int:
        output = theirs.generate(torch.tensor([ids]), max_new_tokens=tokens, do_sample=False)
        return output.shape[1] - len(ids)

    simulator = tokens_per_second(lambda: len(ours.generate(ids, tokens).token_ids))
    print(
        json.dumps({"simulator": simulator, "transformers": tokens_per_second(with_transformers)})
    )


if __name__ == "__main__":
    typer.run(main)
