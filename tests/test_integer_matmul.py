"""The simulator's kernel against exact arithmetic, with and without VNNI."""

import pytest
import torch

from phi_qnn.quantize import integer_matmul


@pytest.mark.parametrize("vnni", [True, False])
@pytest.mark.parametrize(("tokens", "rows"), [(5, 11000), (300, 70)])
def test_the_product_is_the_exact_one_less_its_low_byte(monkeypatch, vnni, tokens, rows):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    generator = torch.Generator().manual_seed(0)
    steps = torch.randint(-(2**12), 2**12, (tokens, 96), generator=generator)
    steps[0, :2] = torch.tensor([-(2**15), 2**15 - 1])
    codes = torch.randint(-128, 128, (rows, 96), generator=generator)
    [found] = integer_matmul.multiply(steps.float(), [codes.to(torch.int8)])
    assert torch.equal(found.long(), (steps @ codes.T) // 256)


@pytest.mark.parametrize(("vnni", "units"), [(True, 0), (False, 1)])
def test_sums_past_24_bits_lose_one_unit_at_most(monkeypatch, vnni, units):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    generator = torch.Generator().manual_seed(0)
    steps = torch.randint(-(2**15), 2**15, (5, 1024), generator=generator)
    codes = torch.randint(-128, 128, (200, 1024), generator=generator)
    [found] = integer_matmul.multiply(steps.float(), [codes.to(torch.int8)])
    assert (found.long() - (steps @ codes.T) // 256).abs().max() <= units


@pytest.fixture(params=["vnni", "avx2", "float"])
def any_kernel(request, monkeypatch):
    if request.param == "avx2" and not torch.cpu._is_avx2_supported():
        pytest.skip("This processor has no AVX2.")
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: request.param == "vnni")
    monkeypatch.setattr(torch.cpu, "_is_avx2_supported", lambda: request.param != "float")


def test_the_estimate_is_close_for_loud_quiet_and_silent_tokens(any_kernel):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randn(600, 96, generator=generator)
    tokens[:3] *= torch.tensor([[1e4], [1e-4], [0]])
    codes = torch.randint(-128, 128, (96, 200), generator=generator, dtype=torch.int8).T
    [found] = integer_matmul.estimate(tokens, [codes])
    exact = tokens @ codes.float().T
    assert ((found - exact).norm(dim=1) <= 0.03 * exact.norm(dim=1)).all()


def test_the_estimate_does_not_overflow_where_loud_channels_meet_large_weights(any_kernel):
    tokens = torch.tensor([[1.0], [-1.0]]).repeat(1, 96)
    codes = torch.tensor([[127], [-128]], dtype=torch.int8).repeat(1, 96)
    [found] = integer_matmul.estimate(tokens, [codes])
    torch.testing.assert_close(found, tokens @ codes.float().T)
