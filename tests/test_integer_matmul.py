"""The simulator's kernel against exact arithmetic, with and without VNNI."""

import pytest
import torch

from phi_qnn.quantize import integer_matmul


@pytest.mark.parametrize("vnni", [True, False])
def test_the_product_is_the_exact_one_less_its_low_byte(monkeypatch, vnni):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    generator = torch.Generator().manual_seed(0)
    steps = torch.randint(-(2**15), 2**15, (5, 96), generator=generator)
    steps[0, :2] = torch.tensor([-(2**15), 2**15 - 1])
    codes = torch.randint(-128, 128, (2100, 96), generator=generator)
    found = torch.empty(5, 2100)
    integer_matmul.multiply(integer_matmul.split_bytes(steps.float()), codes.to(torch.int8), found)
    assert torch.equal(found.long(), (steps @ codes.T) // 256)
