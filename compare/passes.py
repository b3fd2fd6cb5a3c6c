"""The original, the static float model and the simulator, taken part by part in step."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from phi_qnn.compare.original import Original
from phi_qnn.compare.report import ORIGINAL, SIMULATOR, STATIC_FLOAT
from phi_qnn.compare.tallies import CountingOps, LayerTally, logit_noise, relative_noise
from phi_qnn.export.bundle import Bundle
from phi_qnn.quantize.simulator import SimulatedOps
from phi_qnn.quantize.transforms import ResidualBasis
from phi_qnn.static_model.architecture import EMBEDDING, HEAD
from phi_qnn.static_model.checkpoint import Checkpoint
from phi_qnn.static_model.float_ops import FloatOps
from phi_qnn.static_model.windows import run_part, window_attention

# Tokens whose hidden states are held at once. A longer text reads the weights again.
_ROUND_TOKENS = 16384
# Tokens in one call of a block, and in one call of the head, whose rows are far wider.
_BATCH_TOKENS, _HEAD_TOKENS = 512, 128

Run = Callable[[Tensor], Tensor]
ByModel = dict[str, Tensor]


class _Part(NamedTuple):
    models: dict[str, Run]
    uncounted: Run
    """The simulator again, for runs that must not add to the saturation counts."""


class Passes:
    def __init__(
        self, bundle: Bundle, checkpoint: Checkpoint, windows: Tensor, probe: Tensor
    ) -> None:
        """`probe` is one more sequence, of its own length, which only the original reads."""
        manifest = bundle.manifest
        self._bundle, self._checkpoint, self._windows = bundle, checkpoint, windows
        self._architecture = architecture = manifest.architecture
        self._original = Original(checkpoint)
        self._basis = ResidualBasis(architecture, manifest.recipe)
        self._attention = window_attention(architecture, manifest.shape, windows.shape[1])
        self._probe = probe[None]
        self.layers = {part: LayerTally() for part in architecture.parts}
        self.probe_tops: list[int] = []
        """The original's top token after each of the probe's, once `logits` has ended."""

    def logits(self, advance: Callable[[float], None]) -> Iterator[tuple[Tensor, int, ByModel]]:
        """Yield a window, an offset in it, and each model's logits for some rows from there.

        `advance` is told of each window that has passed a part.
        """
        length = self._windows.shape[1]
        for windows in self._windows.split(max(1, _ROUND_TOKENS // length)):
            first_round = not self.probe_tops
            batches = [
                dict.fromkeys((ORIGINAL, STATIC_FLOAT, SIMULATOR), tokens)
                for tokens in windows.split(max(1, _BATCH_TOKENS // length))
            ]
            for name in self._architecture.parts[:-1]:
                self._through(name, batches, first_round, advance)
            yield from self._through_head(windows, batches, first_round, advance)

    def _through(
        self, name: str, batches: list[ByModel], first_round: bool, advance: Callable[[float], None]
    ) -> None:
        part, tally = self._load(name), self.layers[name]
        if first_round:
            self._probe = part.models[ORIGINAL](self._probe)
        for batch in batches:
            before = batch[ORIGINAL]
            batch.update({model: run(batch[model]) for model, run in part.models.items()})
            expected = self._basis.apply(batch[ORIGINAL])
            tally.noise += relative_noise(expected, batch[SIMULATOR]).tolist()
            if not tally.own_noise:
                alone = part.uncounted(before if name == EMBEDDING else self._basis.apply(before))
                tally.own_noise = relative_noise(expected, alone).tolist()
            advance(len(before))

    def _through_head(
        self,
        windows: Tensor,
        batches: list[ByModel],
        first_round: bool,
        advance: Callable[[float], None],
    ) -> Iterator[tuple[Tensor, int, ByModel]]:
        part, tally = self._load(HEAD), self.layers[HEAD]
        if first_round:
            self.probe_tops = part.models[ORIGINAL](self._probe).argmax(-1).flatten().tolist()
        hidden = {
            model: torch.cat([batch.pop(model) for batch in batches]) for model in part.models
        }
        for index, window in enumerate(windows):
            for start in range(0, len(window), _HEAD_TOKENS):
                rows = {
                    m: x[index, None, :, start : start + _HEAD_TOKENS] for m, x in hidden.items()
                }
                logits = {model: run(rows[model])[0, 0] for model, run in part.models.items()}
                tally.noise += logit_noise(logits[ORIGINAL], logits[SIMULATOR]).tolist()
                if len(tally.own_noise) < _BATCH_TOKENS:
                    alone = part.uncounted(self._basis.apply(rows[ORIGINAL]))
                    tally.own_noise += logit_noise(logits[ORIGINAL], alone).tolist()
                yield window, start, logits
            advance(1)

    def _load(self, name: str) -> _Part:
        def on(ops: FloatOps) -> Run:
            return lambda x: run_part(ops, self._architecture, name, x, self._attention)

        weights = self._checkpoint.weights(name)
        quantized = self._bundle.part(name)
        models = {
            ORIGINAL: self._original.load(name, weights),
            STATIC_FLOAT: on(FloatOps(weights)),
            SIMULATOR: on(CountingOps(quantized, self.layers[name])),
        }
        return _Part(models, on(SimulatedOps(quantized)))
