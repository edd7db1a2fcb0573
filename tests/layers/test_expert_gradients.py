"""The backward pass of a block of frozen experts, against autograd through a float64 loop."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from compat_patches.engine.messages import latest_note, note
from compat_patches.layers import expert_gradients
from compat_patches.layers.experts import Experts
from tests.kernels.test_grouped import HIDDEN, INNER, block, exact, routed
from tests.oracle import TOLERANCE, relative_error


@pytest.fixture(autouse=True)
def grouped_in_batches_of_two(monkeypatch):
    monkeypatch.setattr(Experts, "use_grouped_kernel", True, raising=False)
    monkeypatch.setattr(expert_gradients, "_WEIGHTS_PER_BATCH", 4 * HIDDEN * INNER)


def assert_gradients(experts, x, chosen, shares, run=Experts.__call__, order=1, declined=""):
    def gradients(function, x, shares):
        x, shares = x.detach().requires_grad_(), shares.detach().requires_grad_()
        out = function(x, shares)
        found = torch.autograd.grad(out, (x, shares), grad.to(out), create_graph=order > 1)
        return out, *(torch.autograd.grad(found[0], (x, shares), grad.to(out)) if order > 1 else found)

    grad = torch.randn_like(x)
    note("experts", "")
    want = gradients(lambda x, shares: exact(experts, x, chosen, shares), x.double(), shares.double())
    got = gradients(lambda x, shares: run(experts, x, chosen, shares), x, shares)
    assert latest_note("experts").rpartition("because ")[2] == declined
    assert max(map(relative_error, got, want)) < 3 * TOLERANCE[x.dtype]


@pytest.mark.parametrize("kind", ["awq", "gptq-act-order", "awq-bf16"])
def test_the_gradients_of_the_input_and_the_router(kind, device):
    experts = block(kind, device, bias=kind == "gptq-act-order")
    for tokens in (9, 300) if device == "cuda" else (9,):
        assert_gradients(experts, *routed(experts, tokens))


def test_idle_experts_slots_without_an_expert_and_another_activation(device):
    experts = block("awq", device)
    for expert in experts:
        expert.act_fn = torch.nn.GELU()
    x, chosen, shares = routed(experts, 4)
    chosen.copy_(torch.tensor([[0, 5], [3, -1], [4, 3], [5, 5]]))
    assert_gradients(experts, x, chosen.int(), shares.half())


def test_experts_that_differ_in_bits_and_bias(device):
    experts = block("gptq", device, count=2)
    experts[1] = block("gptq-8-bits", device, count=1, bias=True)[0]
    assert_gradients(experts, *routed(experts, 3))


def test_under_checkpointing_and_autocast(device):
    experts = block("awq", device, count=2)
    with torch.autocast(device, torch.bfloat16):
        assert_gradients(experts, *routed(experts, 3), run=lambda *args: checkpoint(*args, use_reentrant=False))


def test_second_derivatives(device):
    experts = block("awq", device, count=2)
    assert_gradients(experts, *routed(experts, 3), order=2)


def test_the_backward_pass_uses_the_weights_of_its_forward_pass(device):
    experts, other = (block("awq", device, count=2) for _ in range(2))

    def then_reload(experts, *routing):
        out = experts(*routing)
        experts.load_state_dict(other.state_dict(), assign=True)
        return out

    assert_gradients(experts, *routed(experts, 3), run=then_reload)


def test_only_the_inputs_are_saved(device):
    experts, saved = block("awq", device, count=2), []
    x, chosen, shares = routed(experts, 3)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        experts(x.requires_grad_(), chosen, shares)
    assert [tensor.shape for tensor in saved] == [x.shape, chosen.shape, shares.shape]


def test_a_bias_that_needs_a_gradient_is_left_to_the_loop(device):
    experts = block("awq", device, count=2, bias=True)
    experts[1].w2.bias.requires_grad_()
    assert_gradients(experts, *routed(experts, 3), declined="a bias needs a gradient")
