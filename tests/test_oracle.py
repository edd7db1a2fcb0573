"""The measure that judges the kernels must see a fault, however small a part of the result it spoils."""

import pytest
import torch

from tests.oracle import assert_product, random_weight, relative_error

FAULTS = {
    "a zeroed element": lambda out, place: out[place].zero_(),
    "a NaN": lambda out, place: out[place].fill_(torch.nan),
    "a row that is a little off": lambda out, place: out[place[0]].mul_(1.02),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_one_fault_in_a_large_product_fails(fault, dtype):
    weight, x = random_weight("awq", 32, 4096, 32, dtype=dtype), torch.randn(1024, 32).to(dtype)
    out = (x.double() @ weight.dense).to(dtype)
    assert_product(out, x, weight)
    FAULTS[fault](out, (700, out[700].abs().median(0).indices))
    with pytest.raises(AssertionError):
        assert_product(out, x, weight)


def test_a_small_row_is_measured_against_itself():
    want = torch.tensor([[1e3], [1e-3], [0.0]]).expand(3, 32)
    assert relative_error(want, want) == 0
    assert relative_error(want * torch.tensor([[1], [0], [1]]), want) == 1
    assert relative_error(want + torch.tensor([[0], [0], [1e-9]]), want) == torch.inf
