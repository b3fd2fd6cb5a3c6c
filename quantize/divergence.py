"""How far one model's numbers are from another's."""

from torch import Tensor


def kl_by_token(reference_logits: Tensor, logits: Tensor) -> Tensor:
    """KL divergence in nats from the reference's next-token distribution, for each row."""
    reference, other = reference_logits.log_softmax(-1), logits.log_softmax(-1)
    return (reference.exp() * (reference - other)).sum(-1).clamp_min(0)
