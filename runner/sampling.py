"""Choosing a token as the stock runner does."""

import torch
from torch import Tensor

_TOP_P = 0.9


def sample(logits: Tensor, temperature: float) -> int:
    if temperature == 0:
        return int(logits.argmax())
    shares, tokens = (
        ((logits.double() - logits.max()) / temperature).softmax(-1).sort(descending=True)
    )
    kept = shares[shares.cumsum(0) - shares <= _TOP_P]
    return int(tokens[torch.multinomial(kept, 1)])
