"""Running figures, which keep a few numbers for each token and never its logits."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from phi_qnn.compare.report import Layer, Score
from phi_qnn.quantize.divergence import kl_by_token
from phi_qnn.quantize.encoding import FIXED
from phi_qnn.quantize.part import QuantizedPart
from phi_qnn.quantize.simulator import SimulatedOps

# float32 tells nothing of errors below this, and JSON has no infinite decibels.
_LEAST_NOISE = 1e-15


def relative_noise(reference: Tensor, value: Tensor) -> Tensor:
    """Noise power over signal power for each token, lest a few loud ones hide the rest."""
    signal = vector_norm(reference, dim=-1).clamp_min(_LEAST_NOISE)
    return (vector_norm(reference - value, dim=-1) / signal).square().flatten()


def logit_noise(reference: Tensor, logits: Tensor) -> Tensor:
    """The same about each row's mean, which has no effect on the distribution."""
    signal = reference.var(-1).clamp_min(_LEAST_NOISE)
    return ((reference - logits).var(-1) / signal).flatten()


def decibels(noise: Tensor) -> float:
    return float(-10 * noise.mean().clamp_min(_LEAST_NOISE).log10())


class Predictions:
    """What one model predicts, token by token."""

    def __init__(self) -> None:
        self._tops: list[int] = []
        self._losses: list[float] = []

    def add(self, logits: Tensor, next_ids: Tensor) -> None:
        """`next_ids` is one short where the rows end a window."""
        self._tops += logits.argmax(-1).tolist()
        losses = F.cross_entropy(logits[: len(next_ids)], next_ids, reduction="none")
        self._losses += losses.tolist()

    @property
    def tops(self) -> Tensor:
        return torch.tensor(self._tops)

    @property
    def perplexity(self) -> float:
        return float(torch.tensor(self._losses, dtype=torch.float64).mean().exp())


class Distance:
    """How far one model's logits are from a reference's, token by token."""

    def __init__(self, reference: Predictions, other: Predictions) -> None:
        self._reference, self._other = reference, other
        self._kl: list[float] = []
        self._noise: list[float] = []

    def add(self, reference: Tensor, logits: Tensor) -> None:
        self._kl += kl_by_token(reference, logits).tolist()
        self._noise += logit_noise(reference, logits).tolist()

    @property
    def kl(self) -> Tensor:
        return torch.tensor(self._kl)

    def score(self) -> Score:
        return Score(
            kl=float(self.kl.mean()),
            kl_p99=float(self.kl.quantile(0.99)),
            sqnr_db=decibels(torch.tensor(self._noise)),
            top1=float((self._reference.tops == self._other.tops).double().mean()),
            perplexity=self._other.perplexity,
        )


class LayerTally:
    def __init__(self) -> None:
        self.noise: list[float] = []
        self.own_noise: list[float] = []
        self.values: Counter[str] = Counter()
        self.clipped: Counter[str] = Counter()

    def layer(self, name: str) -> Layer:
        shares = {site: count / self.values[site] for site, count in self.clipped.items() if count}
        return Layer(
            name=name,
            sqnr_db=decibels(torch.tensor(self.noise)),
            own_sqnr_db=decibels(torch.tensor(self.own_noise)),
            saturation=max(shares.values(), default=0.0),
            saturated_site=max(shares, key=shares.__getitem__, default=None),
        )


class CountingOps(SimulatedOps):
    """The simulator, counting the values that fall outside their site's range."""

    def __init__(self, part: QuantizedPart, tally: LayerTally) -> None:
        super().__init__(part)
        self._tally = tally

    def emit(self, site: str, value: Tensor) -> Tensor:
        # A fixed range ends one step short of 1, which is no fault of the calibration.
        if site not in FIXED:
            encoding = self.encodings[site]
            bottom, top = encoding.steps
            low, high = (bottom - 0.5) * encoding.scale, (top + 0.5) * encoding.scale
            self._tally.values[site] += value.numel()
            if value.amin() < low or value.amax() > high:
                self._tally.clipped[site] += int(((value < low) | (value > high)).count_nonzero())
        return super().emit(site, value)
