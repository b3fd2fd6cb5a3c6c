"""Tokens a pass under lookahead decoding, on model-written chat, code and summary prompts.

python bench/lookahead.py [--settings "NGRAM WINDOW GCAP"]... [--bundle BUNDLE]

Runs SmolLM2 in float and checks the text against plain decoding, or runs a lookahead bundle.
"""

from pathlib import Path

import typer

import phi_qnn

ARTICLE = (
    "The town council met on Tuesday to decide the future of the old railway station. The building "
    "has stood empty since the line closed, and repairs to its roof would cost about two million "
    "pounds. A local group wants to turn it into a library and a market hall, while a developer "
    "has offered to buy the site for flats. After three hours of debate, the council voted to "
    "keep the station and to ask the national heritage fund for half of the money."
)
NOTES = (
    "Monday: the login service was down for forty minutes after a certificate expired. Tuesday: "
    "the team added an alert for certificates that expire within thirty days. Wednesday: a second "
    "outage came from a full disk on the database server. Thursday: old logs were moved to cheaper "
    "storage. Friday: the team agreed to review all alerts once a month."
)
PROMPTS = {
    "chat": [
        "I would like to learn python, could you teach me with a simple example?",
        "What should I think about before adopting a dog?",
        "Explain why the sky is blue.",
    ],
    "code": [
        "Write a Python function that merges two sorted lists.",
        "Write a JavaScript class for a bank account with deposit and withdraw methods.",
        "Write a C function that reverses a linked list.",
    ],
    "summary": [f"Summarize this article.\n\n{ARTICLE}", f"Summarize these notes.\n\n{NOTES}"],
}


def answers(model: phi_qnn.Model, tokens: int) -> dict[str, list[phi_qnn.Generation]]:
    return {kind: [model.generate(p, tokens) for p in prompts] for kind, prompts in PROMPTS.items()}


def rate(results: list[phi_qnn.Generation]) -> float:
    """The first token of an answer comes from prefill, so it is not counted."""
    return sum(len(r.token_ids) - 1 for r in results) / sum(r.passes for r in results)


def report(label: str, results: dict[str, list[phi_qnn.Generation]]) -> None:
    kinds = ", ".join(f"{kind} {rate(some):.2f}" for kind, some in results.items())
    everything = [result for some in results.values() for result in some]
    print(f"{label}: {rate(everything):.2f} tokens a pass ({kinds})", flush=True)


def main(
    settings: list[str] | None = None,
    bundle: Path | None = None,
    tokens: int = 256,
    check: bool = True,
) -> None:
    if bundle:
        return report(str(bundle), answers(phi_qnn.load(bundle), tokens))
    shape = {"on": "float", "max_seq_len": 1024}
    plain = answers(phi_qnn.load("smollm2_135m", **shape), tokens) if check else {}
    for numbers in settings or [""]:
        lookahead = phi_qnn.Lookahead(**dict(zip(("ngram", "window", "gcap"), numbers.split())))
        model = phi_qnn.load("smollm2_135m", model_mode="lookahead", lookahead=lookahead, **shape)
        results = answers(model, tokens)
        report(f"{lookahead}, {lookahead.rows} rows", results)
        for kind, expected in plain.items():
            same = sum(a.token_ids == b.token_ids for a, b in zip(expected, results[kind]))
            print(f"  {kind}: {same} of {len(expected)} answers equal plain decoding's")
    return None


if __name__ == "__main__":
    typer.run(main)
