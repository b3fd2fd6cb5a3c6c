"""Scoring a bundle at each step from transformers to the NPU."""

import os
from pathlib import Path

import torch
from torch import Tensor

from phi_qnn.compare.greedy import GreedyRun
from phi_qnn.compare.passes import Passes
from phi_qnn.compare.report import (
    ORIGINAL,
    SIMULATOR,
    STATIC_FLOAT,
    Report,
    Rung,
    Thresholds,
    WorstToken,
)
from phi_qnn.compare.tallies import Distance, Predictions
from phi_qnn.errors import PhiQnnError, explained
from phi_qnn.export.bundle import Bundle
from phi_qnn.export.manifest import Manifest
from phi_qnn.progress import progress
from phi_qnn.quantize.texts import HELD_OUT_SAMPLE, read_token_ids
from phi_qnn.runner.backends import open_bundle
from phi_qnn.runner.model import Model
from phi_qnn.static_model.checkpoint import Checkpoint
from phi_qnn.static_model.tokenizer import Tokenizer
from phi_qnn.static_model.windows import cut_windows

# Tokens of text and of greedy output. The emulator needs seconds for a token of a real model.
_DEFAULT_TOKENS = {SIMULATOR: (4096, 32), "emulator": (64, 4), "device": (512, 32)}
_WORST_TOKENS, _CONTEXT_TOKENS = 8, 10


def compare_bundle(
    bundle_path: str | os.PathLike[str],
    *,
    on: str = SIMULATOR,
    text: str | os.PathLike[str] | None = None,
    text_tokens: int | None = None,
    model: str | os.PathLike[str] | None = None,
    greedy_tokens: int | None = None,
    max_kl: float | None = None,
    max_kl_p99: float | None = None,
    min_top1: float | None = None,
    max_perplexity_ratio: float | None = None,
    serial: str | None = None,
    host: str | None = None,
    build_folder: str | os.PathLike[str] | None = None,
) -> Report:
    """Score a bundle against its original on the file `text`, or on the held-out sample.

    `model` replaces the original that the manifest names. A missed threshold raises nothing: it
    is listed in the report's `failures`.
    """
    on = on.strip().lower()
    if on not in _DEFAULT_TOKENS:
        raise PhiQnnError(f"Cannot compare on {on!r}. Choose one of {', '.join(_DEFAULT_TOKENS)}.")
    with explained("Impossible threshold", "Correct that option.", ValueError):
        thresholds = Thresholds(
            max_kl=max_kl,
            max_kl_p99=max_kl_p99,
            min_top1=min_top1,
            max_perplexity_ratio=max_perplexity_ratio,
        )
    text_tokens = _DEFAULT_TOKENS[on][0] if text_tokens is None else text_tokens
    greedy_tokens = _DEFAULT_TOKENS[on][1] if greedy_tokens is None else greedy_tokens
    bundle = Bundle.open(bundle_path)
    tokenizer = Tokenizer(bundle.tokenizer_folder())
    path = HELD_OUT_SAMPLE if text is None else Path(text)
    windows = _windows(bundle.manifest, read_token_ids(path, tokenizer, text_tokens))
    checkpoint = _open_original(bundle.manifest, model)

    phone = {"serial": serial, "host": host, "build_folder": build_folder}
    with open_bundle(bundle, on, **phone) as backend, torch.inference_mode():
        greedy = GreedyRun(backend, windows[0].tolist(), greedy_tokens)
        passes = Passes(bundle, checkpoint, windows, greedy.probe)
        ladder = _Ladder(on)
        ladder.climb(passes, backend, len(windows))

    chosen = ladder.distances[ORIGINAL, on]
    report = Report(
        **dict(chosen.score()),
        float_perplexity=ladder.predictions[ORIGINAL].perplexity,
        on=on,
        model=checkpoint.source.name,
        recipe=bundle.manifest.recipe.name,
        text="the held-out sample"
        if text is None
        else os.fsencode(path.name).decode(errors="replace"),
        tokens=windows.numel(),
        windows=len(windows),
        ladder=ladder.rungs(),
        greedy=greedy.parting(passes.probe_tops),
        layers=[tally.layer(name) for name, tally in passes.layers.items()],
        worst_tokens=ladder.worst_tokens(windows, tokenizer),
        kl_by_position=chosen.kl.view_as(windows).mean(0).tolist(),
    )
    report.failures = thresholds.missed_by(report)
    return report


def _windows(manifest: Manifest, ids: list[int]) -> Tensor:
    """Windows of one context, each cut to the longest prompt that the phone's runner takes."""
    manifest.architecture.check_token_ids(ids)
    windows = cut_windows(ids, manifest.shape.max_seq_len)[:, : manifest.shape.max_prompt_tokens]
    if windows.shape[1] < 2:
        raise PhiQnnError(
            "One token is too few to score. Give a longer text, a larger --text-tokens, or a "
            "bundle with a larger context."
        )
    return windows


def _open_original(manifest: Manifest, model: str | os.PathLike[str] | None) -> Checkpoint:
    remedy = "Pass --model with the checkpoint that this bundle was made from."
    source = manifest.source
    if model is None and Path(source.name).is_absolute() and not Path(source.name).exists():
        raise PhiQnnError(f"The original model is no longer at {source.name}. {remedy}")
    same = model is None or os.fspath(model) == source.name
    checkpoint = Checkpoint.open(model or source.name, source.revision if same else None)
    ours, theirs = dict(manifest.architecture), dict(checkpoint.architecture)
    if different := [key for key in ours if ours[key] != theirs[key]]:
        raise PhiQnnError(
            f"{checkpoint.source.name} differs from the bundle in {', '.join(different)}. {remedy}"
        )
    checkpoint.weight_files()  # missing weights are better found before the back end starts
    return checkpoint


class _Ladder:
    def __init__(self, on: str) -> None:
        self.on = on
        pairs = [(ORIGINAL, STATIC_FLOAT), (ORIGINAL, SIMULATOR)]
        if on != SIMULATOR:
            pairs += [(ORIGINAL, on), (SIMULATOR, on)]
        self.predictions = {name: Predictions() for pair in pairs for name in pair}
        self.distances = {
            (reference, name): Distance(self.predictions[reference], self.predictions[name])
            for reference, name in pairs
        }

    def climb(self, passes: Passes, backend: Model, windows: int) -> None:
        with progress("Comparing", windows * len(passes.layers)) as advance:
            for window, start, logits in passes.logits(advance):
                end = start + len(logits[ORIGINAL])
                if self.on != SIMULATOR:
                    if start == 0:
                        whole_window = backend.logits(window)
                    logits[self.on] = whole_window[start:end]
                for name, predictions in self.predictions.items():
                    predictions.add(logits[name], window[start + 1 : end + 1])
                for (reference, name), distance in self.distances.items():
                    distance.add(logits[reference], logits[name])

    def rungs(self) -> list[Rung]:
        return [
            Rung(name=name, reference=reference, **dict(distance.score()))
            for (reference, name), distance in self.distances.items()
        ]

    def worst_tokens(self, windows: Tensor, tokenizer: Tokenizer) -> list[WorstToken]:
        kl = self.distances[ORIGINAL, self.on].kl
        original_tops, tops = self.predictions[ORIGINAL].tops, self.predictions[self.on].tops
        worst = []
        for index in kl.argsort(descending=True)[:_WORST_TOKENS].tolist():
            window, position = divmod(index, windows.shape[1])
            context = windows[window, : position + 1][-_CONTEXT_TOKENS:]
            worst.append(
                WorstToken(
                    kl=float(kl[index]),
                    context=tokenizer.decode(context.tolist()),
                    original_token=tokenizer.decode([int(original_tops[index])]),
                    token=tokenizer.decode([int(tops[index])]),
                )
            )
        return worst
