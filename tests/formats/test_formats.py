"""Each format's dequantize, pack and slice against the oracle."""

import pytest
import torch

from compat_patches.formats import INPUTS, OUTPUTS
from compat_patches.formats.minifloats import from_e2m1
from tests.kernels.calls import packed
from tests.oracle import random_weight

CASES = {
    "awq": ("awq", 128, 64, 32),
    "gptq-2-bits": ("gptq", 128, 64, 32, 2),
    "gptq-3-bits": ("gptq", 128, 64, 32, 3),
    "gptq-3-bits-ragged": ("gptq", 80, 48, 20, 3),
    "gptq": ("gptq", 128, 64, 32),
    "gptq-8-bits-one-group": ("gptq", 128, 64, 128, 8),
    "float-zeros": ("float-zeros", 128, 64, 32),
    "hqq-2-bits": ("hqq", 128, 64, 16, 2),
    "hqq-3-bits": ("hqq", 128, 64, 16, 3),
    "hqq": ("hqq", 128, 64, 16),
}


@pytest.fixture(params=[*CASES, "gptq-act-order", "gptq-v2"])
def oracle(request):
    options = {"act_order": "act-order" in request.param, "v2": "v2" in request.param}
    return random_weight(*CASES.get(request.param, CASES["gptq"]), **options)


def test_packing_inverts_unpacking(oracle):
    layout, tensors, _ = weight = packed(oracle)
    assert torch.equal(weight.dequantize(torch.float64), oracle.dense)
    codes, zeros = layout.unpack_codes(oracle.qweight, 0, layout.in_features), layout.unpack_zeros(oracle.zeros)
    torch.testing.assert_close(layout.pack(codes, oracle.scales, zeros, oracle.g_idx).tensors, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("axis", [INPUTS, OUTPUTS])
def test_slices_hold_their_part_of_the_weight_and_join_again(oracle, axis):
    weight = packed(oracle, torch.randn(oracle.layout[3]).half())
    size = weight.layout.shape[axis]
    if size % 64 or (oracle.layout[0], axis) == ("hqq", OUTPUTS):
        with pytest.raises(ValueError, match=r"only at multiples of 32|do not fit|run along the outputs"):
            weight.slice(axis, 0, size // 2)
        return
    (first, dims), (second, _) = weight.slice(axis, 0, size // 2), weight.slice(axis, size // 2, size)
    assert torch.equal(torch.cat([part.dequantize(torch.float64) for part in (first, second)], axis), oracle.dense)
    assert torch.equal(torch.cat([first.bias, second.bias]) if axis == OUTPUTS else second.bias, weight.bias)
    both = {n: torch.cat([t, second.tensors[n]], dims[n]) if n in dims else t for n, t in first.tensors.items()}
    assert all(torch.equal(t, weight.tensors[name]) for name, t in weight.layout.joined(both, first.layout).items())


def test_a_cut_through_a_word_or_into_tiny_groups_is_refused():
    awq = packed(random_weight("awq", 128, 64, 32))
    with pytest.raises(ValueError, match="qweight can be cut only at multiples of 8 outputs, not from 0 to 12"):
        awq.slice(OUTPUTS, 0, 12)
    with pytest.raises(ValueError, match="64 inputs do not fit group_size=32"):
        awq.slice(INPUTS, 16, 80)


def test_every_pair_of_fp4_codes_by_arithmetic():
    pairs = torch.arange(256, dtype=torch.uint8)[None]
    values = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    expected = [values[code] for byte in range(256) for code in (byte % 16, byte // 16)]
    assert from_e2m1(pairs, torch.float32).tolist() == [expected]
