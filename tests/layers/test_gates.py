"""Experts with a gate of their own, or with none, on the grouped kernel: against their own loop in float64."""

import copy
import functools

import pytest
import torch
import transformers

from compat_patches.engine.messages import latest_note, note
from compat_patches.kernels.triton.ops.activation import Activation
from compat_patches.layers.experts import Experts, OwnGateExpert, UngatedExpert
from compat_patches.layers.gates import fused_gate, gate_of
from compat_patches.patches.probes.tiny import tiny_model
from compat_patches.patches.transformers.loading.v4_experts import clamped_swiglu
from tests.kernels.test_grouped import block, routed
from tests.oracle import TOLERANCE, relative_error

CLAMPED = functools.partial(clamped_swiglu, alpha=1.702, limit=1.0)
FUSED = Activation("silu", alpha=1.702, limit=1.0, up_offset=1.0)
KINDS = {
    "gpt-oss": (lambda layers: OwnGateExpert(layers, CLAMPED, interleaved=True), FUSED),
    "gpt-oss in halves": (lambda layers: OwnGateExpert(layers, CLAMPED, False), FUSED._replace(is_interleaved=True)),
    "a gate that torch runs": (lambda layers: OwnGateExpert(layers, torch.nn.functional.glu, False), None),
    "no gate": (lambda layers: UngatedExpert(dict(list(layers.items())[1:]), torch.nn.Tanh()), None),
    "squared ReLU": (
        lambda layers: UngatedExpert(dict(list(layers.items())[1:]), transformers.activations.ACT2FN["relu2"]),
        Activation("relu2", is_gated=False),
    ),
}


@pytest.fixture(autouse=True)
def grouped(monkeypatch):
    monkeypatch.setattr(Experts, "use_grouped_kernel", True, raising=False)


def experts_of(make, device):
    """And an input with its routing."""
    usual = block("awq", device, count=2, bias=True)
    experts = Experts(make({name: getattr(own, name) for name in ("w1", "w3", "w2")}) for own in usual)
    x, chosen, shares = routed(usual, 3)
    return experts, (4 * x, chosen, shares)


def assert_right(experts, routing, declined="", with_gradients=True):
    def results(experts, x, chosen, shares):
        x, shares = x.detach().requires_grad_(), shares.detach().requires_grad_()
        out = experts(x, chosen, shares)
        return out, *torch.autograd.grad(out, (x, shares), grad.to(out))

    (x, chosen, shares), dense, grad = routing, Experts(map(copy.copy, experts)), torch.randn_like(routing[0])
    for expert in dense:
        expert._modules = dict(expert._modules)
        for name in expert.projection_names:
            layer, linear = getattr(expert, name), torch.nn.Linear(1, 1)
            linear.weight.data, linear.bias.data = layer.exact.T, layer.bias.double()
            setattr(expert, name, linear)
    want = results(dense, x.double(), chosen, shares.double())[: None if with_gradients else 1]
    note("experts", "")
    assert max(map(relative_error, results(experts, *routing), want)) < 6 * TOLERANCE[x.dtype]
    assert latest_note("experts").rpartition("because ")[2] == declined


@pytest.mark.parametrize("kind", KINDS)
def test_both_passes(kind, device):
    experts, routing = experts_of(KINDS[kind][0], device)
    assert fused_gate(gate_of(experts), len(experts[0].projection_names) == 3) == KINDS[kind][1]
    assert_right(experts, routing)


@pytest.mark.skipif(transformers.__version__ < "5", reason="its gpt-oss has no method for the gate")
def test_a_change_to_the_gate_is_followed(device):
    owner = tiny_model("gpt_oss", num_hidden_layers=1).model.layers[0].mlp.experts
    experts, routing = experts_of(lambda layers: OwnGateExpert(layers, owner._apply_gate, True), device)
    assert_right(experts, routing)
    owner.limit = 0.125
    assert_right(experts, routing, with_gradients=False)  # which jump where rounding crosses the limit
    experts[0].apply_gate = experts[1].apply_gate = lambda both: both[:, ::2]
    assert_right(experts, routing, "the experts' gate is not one of transformers', or was changed")
