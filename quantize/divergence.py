"""How far one model's numbers are from another's."""

import torch
from torch import Tensor


def kl_by_token(reference_logits: Tensor, logits: Tensor) -> Tensor:
    """KL divergence in nats from the reference's next-token distribution, for each row."""
    reference, other = reference_logits.log_softmax(-1), logits.log_softmax(-1)
    return (reference.exp() * (reference - other)).sum(-1).clamp_min(0)


def sqnr_db(reference: Tensor, value: Tensor) -> float:
    tiny = torch.finfo(torch.float32).tiny
    signal, noise = (x.square().sum().clamp_min(tiny) for x in (reference, reference - value))
    return float(10 * (signal.log10() - noise.log10()))
