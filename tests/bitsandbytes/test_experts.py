"""Experts of bitsandbytes' layers on the grouped kernel."""

import pytest
import torch
from torch import nn

from compat_patches.layers.experts import Experts, GatedExpert
from compat_patches.layers.moe import bind_experts, grouped_forward

from .layers import DEVICE, N, assert_near, dense_weight, eight_bits, four_bits


def experts_of(make):
    names = ("gate_proj", "up_proj", "down_proj")
    return Experts(GatedExpert({name: make(inputs=N) for name in names}, nn.SiLU()) for _ in range(2))


def routed():
    x, ids = torch.randn(20, N, device=DEVICE).half(), torch.randint(2, (20, 1), device=DEVICE)
    return x, ids, torch.rand(20, 1, device=DEVICE).half()


def expected(experts, x, ids, shares):
    gate, up, down = (torch.stack([dense_weight(layer) for layer in same])[ids[:, 0]] for same in _columns(experts))
    rows = x.double()[:, :, None]
    return (down @ (nn.functional.silu(gate @ rows) * (up @ rows)))[:, :, 0] * shares


def _columns(experts):
    return zip(*((expert.gate_proj, expert.up_proj, expert.down_proj) for expert in experts))


@pytest.mark.slow
@pytest.mark.parametrize("make", [four_bits, eight_bits])
def test_the_product_and_its_gradient(make, patches):
    experts, (x, ids, shares) = experts_of(make), routed()
    got, want = grouped_forward(experts, x.requires_grad_(), ids, shares, True), expected(experts, x, ids, shares)
    assert_near(got, want)
    assert_near(*(torch.autograd.grad(out.sum(), x)[0] for out in (got, want)))


def test_new_scales_are_noticed(patches):
    experts = experts_of(four_bits)
    binding = bind_experts(experts)
    assert binding.obstacle is None and binding.watch.is_current(experts)
    state = experts[1].up_proj.weight.quant_state
    kept, state.offset = state.offset, state.offset * 3
    assert kept is not state.offset and not binding.watch.is_current(experts)


def test_a_view_that_fsdp_leaves_as_a_plain_attribute_is_watched(patches):
    experts = experts_of(four_bits)
    layer = experts[0].up_proj
    codes = layer._parameters.pop("weight").data
    layer.weight = codes
    binding = bind_experts(experts)
    assert binding.obstacle is None and binding.watch.is_current(experts)
    layer.weight = codes.clone()
    assert not binding.watch.is_current(experts)


def test_an_expert_with_a_bias_is_left_to_the_loop(patches):
    experts = experts_of(lambda inputs: four_bits(inputs=inputs, bias=True))
    assert grouped_forward(experts, *routed()) is None
