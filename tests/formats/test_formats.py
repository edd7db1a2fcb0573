"""Each format's unpack, pack, slice and concatenate against the oracle."""

import pytest
import torch

from compat_patches.formats import INPUTS, OUTPUTS, PackedWeight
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


def halves(weight, axis):
    size = weight.layout.shape[axis]
    return [weight.slice(axis, 0, size // 2), weight.slice(axis, size // 2, size)]


def test_packing_inverts_unpacking(oracle):
    weight = packed(oracle)
    assert torch.equal(weight.dequantize(torch.float64), oracle.dense)
    torch.testing.assert_close(
        PackedWeight.pack(weight.layout, weight.unpack()).tensors(), weight.tensors(), rtol=0, atol=0
    )


@pytest.mark.parametrize("axis", [INPUTS, OUTPUTS])
def test_slices_hold_their_part_of_the_product(oracle, axis):
    bias = torch.randn(oracle.layout[3]).half()
    parts = halves(packed(oracle, bias), axis)
    for part, want in zip(parts, oracle.dense.chunk(2, axis)):
        part.check()
        assert torch.equal(part.dequantize(torch.float64), want)
    assert torch.equal(torch.cat([part.bias for part in parts if part.bias is not None]), bias)


@pytest.mark.parametrize("axis", [INPUTS, OUTPUTS])
def test_concatenating_inverts_slicing(oracle, axis):
    weight = packed(oracle, torch.randn(oracle.layout[3]).half())
    parts = halves(weight, axis)
    if (oracle.layout[0], axis) == ("hqq", OUTPUTS):  # each part has its own groups, and HQQ's interleave
        with pytest.raises(ValueError, match="cannot hold these 8 groups"):
            PackedWeight.concatenate(parts, axis)
        return
    whole = PackedWeight.concatenate(parts, axis)
    whole.check()
    assert torch.equal(whole.dequantize(torch.float64), oracle.dense) and torch.equal(whole.bias, weight.bias)


def test_what_a_format_cannot_hold_is_refused():
    awq, gptq = (packed(random_weight(name, 128, 64, 32, act_order=name == "gptq")) for name in ("awq", "gptq"))
    with pytest.raises(ValueError, match="outputs of 8"):
        awq.slice(OUTPUTS, 0, 12)
    with pytest.raises(ValueError, match="cannot hold these 3 groups"):
        awq.slice(INPUTS, 16, 79)
    with pytest.raises(ValueError, match="different formats"):
        PackedWeight.concatenate([awq, gptq], OUTPUTS)
    with pytest.raises(ValueError, match="grouped differently"):
        PackedWeight.concatenate([gptq, packed(random_weight("gptq", 128, 64, 32))], OUTPUTS)
