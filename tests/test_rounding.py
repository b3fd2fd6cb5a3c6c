"""GPTQ's feedback against the factoring that defines it."""

import torch

from phi_qnn.quantize.rounding import plan_feedback


def test_the_feedback_is_the_ldl_factoring_of_the_damped_hessian():
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(40, 1100, generator=generator)  # two whole panels and a part of one
    inputs = torch.randn(300, 40, generator=generator) @ mixing
    order, carry, importance, _ = plan_feedback(inputs, None)
    hessian = (inputs.T @ inputs)[order][:, order]
    hessian += 0.2 * hessian.diagonal().mean() * torch.eye(1100)
    assert torch.equal(carry, carry.triu())
    assert torch.equal(carry.diagonal(), torch.ones(1100))
    torch.testing.assert_close(carry * importance @ carry.T, hessian, rtol=1e-4, atol=0.1)
