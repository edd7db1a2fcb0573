"""The grouped kernel against a float64 loop over the experts, and the cases in which it must stand back."""

import copy
import functools
import gc
import weakref

import pytest
import torch

import compat_patches
from compat_patches.engine.messages import latest_note
from compat_patches.kernels.device import gpu_info
from compat_patches.kernels.triton import moe_kernel
from compat_patches.kernels.triton.matmul.weight_table import weight_table
from compat_patches.kernels.triton.ops.activation import Activation
from compat_patches.kernels.triton.runtime import launcher
from compat_patches.layers.experts import Experts, GatedExpert
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.layers.moe import grouped_forward as grouped
from tests.oracle import TOLERANCE, random_weight, relative_error

from .calls import packed

HIDDEN, INNER = 128, 96
KINDS = {
    "awq": ("awq", {}),
    "awq-bf16": ("awq", {"dtype": torch.bfloat16}),
    "gptq": ("gptq", {}),
    "gptq-act-order": ("gptq", {"act_order": True}),
    "gptq-3-bits-v2": ("gptq", {"bits": 3, "v2": True}),
    "gptq-8-bits": ("gptq", {"bits": 8}),
    "float-zeros": ("float-zeros", {}),
}


def block(kind, device, count=5, hidden=HIDDEN, inner=INNER, bias=False):
    """Each layer keeps its exact weight as `exact`."""
    format, options = KINDS[kind]
    if options.get("act_order") and not gpu_info(torch.empty(0, device=device).device).has_tensor_cores(torch.float16):
        pytest.skip("without tensor cores, experts with act-order take the loop")

    def layer(k, n):
        weight = random_weight(format, k, n, 32, device=device, **options)
        offset = torch.randn(n).to(weight.scales) * 0.1 if bias else None
        made = QuantizedLinear(packed(weight, offset))
        made.exact = weight.dense
        return made

    def expert():
        sizes = {"w1": (hidden, inner), "w3": (hidden, inner), "w2": (inner, hidden)}
        return GatedExpert({name: layer(*size) for name, size in sizes.items()}, torch.nn.SiLU())

    return Experts(expert() for _ in range(count))


def routed(experts, tokens, top_k=2):
    first = experts[0].w1
    x = torch.randn(tokens, first.in_features).to(first.scales)
    shares, chosen = torch.randn(tokens, len(experts), device=x.device).softmax(-1).topk(top_k)
    return x, chosen, shares


def exact(experts, x, chosen, shares):
    def apply(layer, rows):
        return rows @ layer.exact + (0 if layer.bias is None else layer.bias.double())

    total = torch.zeros_like(x, dtype=torch.float64)
    for number, expert in enumerate(experts):
        inner = expert.act_fn(apply(expert.w1, x.double())) * apply(expert.w3, x.double())
        total += apply(expert.w2, inner) * (shares * (chosen == number)).sum(-1, keepdim=True)
    return total


def assert_right(experts, *routing, run=grouped):
    got = run(experts, *routing)
    assert got.dtype == routing[0].dtype
    slack = 2.5 if got.is_cpu and got.dtype is torch.bfloat16 else 2  # the interpreter truncates to bfloat16
    assert relative_error(got, exact(experts, *routing)) < slack * TOLERANCE[got.dtype]  # three products, each rounded


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_and_token_count(kind, device):
    experts = block(kind, device, bias=kind == "gptq")
    for tokens in (1, 2, 9, 70, 300, 1500) if device == "cuda" else (1, 9, 70) if kind == "awq" else (1, 9):
        assert_right(experts, *routed(experts, tokens))


def test_experts_and_projections_that_differ_in_bits_and_format(device):
    experts, wide, other = (block(kind, device, count=3) for kind in ("gptq", "gptq-8-bits", "float-zeros"))
    experts[1], experts[2].w3, experts[0].w2 = wide[1], wide[2].w3, other[0].w2
    for tokens in (1, 9, 300) if device == "cuda" else (1, 9):
        assert_right(experts, *routed(experts, tokens))


def test_another_activation(device):
    experts = block("awq", device)
    for expert in experts:
        expert.act_fn = torch.nn.GELU()
    assert_right(experts, *routed(experts, 3))


ACTIVATIONS = {
    "gelu": (Activation("gelu_tanh"), lambda gate, up: torch.nn.functional.gelu(gate, approximate="tanh") * up),
    "clamped": (
        Activation("silu", alpha=1.702, limit=0.25, up_offset=1.0),
        lambda gate, up: (up.clamp(-0.25, 0.25) + 1) * (gate := gate.clamp(max=0.25)) * (1.702 * gate).sigmoid(),
    ),
    "ungated": (Activation("relu2", is_gated=False), lambda up: up.clamp(min=0) ** 2),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_kernels_own_activations(name, device):
    (activation, function), experts = ACTIVATIONS[name], block("awq", device, count=3, bias=True)
    first = ["w1", "w3"][: 1 + activation.is_gated]
    gate_up, down = (
        weight_table([[getattr(expert, layer).packed_weight() for expert in experts] for layer in layers])
        for layers in (first, ["w2"])
    )
    x, chosen, shares = routed(experts, 2)
    kernel = moe_kernel((gate_up.parts,), (down.parts,), len(experts), x.dtype)
    want = torch.zeros_like(x, dtype=torch.float64)
    for number, expert in enumerate(experts):
        inner = function(*(x.double() @ getattr(expert, layer).exact + getattr(expert, layer).bias for layer in first))
        want += (inner @ expert.w2.exact + expert.w2.bias) * (shares * (chosen == number)).sum(-1, keepdim=True)
    assert relative_error(kernel.run([gate_up], [down], activation, x, chosen, shares), want) < 2 * TOLERANCE[x.dtype]
    with pytest.raises(ValueError, match="cannot turn"):
        kernel.run([gate_up], [down], activation._replace(is_gated=not activation.is_gated), x, chosen, shares)


def test_lopsided_routing_and_slots_that_choose_no_expert(device):
    experts = block("awq", device)
    for tokens in (1, 40):
        x, chosen, shares = routed(experts, tokens)
        chosen[:, 0], chosen[::2, 1] = 3, len(experts)
        assert_right(experts, x, chosen, shares)


def test_split_sums_and_inputs_that_are_not_contiguous(device):
    experts = block("gptq", device, count=2, hidden=1056, inner=32)
    x, chosen, shares = routed(experts, 2)
    assert_right(experts, x.T.contiguous().T, chosen.int(), shares.double().T.contiguous().T)


def test_the_number_of_launches_does_not_depend_on_the_experts(device, monkeypatch):
    launches, original = [], launcher.Device.launch
    monkeypatch.setattr(launcher.Device, "launch", lambda *args: launches.append(1) or original(*args))
    for count in (2, 7):
        experts = block("awq", device, count)
        launches.clear()
        grouped(experts, *routed(experts, 8))
        assert len(launches) == 5


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 3])
def test_moved_swapped_and_reloaded_weights_are_followed(tokens, device):
    experts, other = block("gptq", device), block("gptq-act-order", device)
    routing, layer = routed(experts, tokens, top_k=5), experts[1].w1
    assert_right(experts, *routing)
    still_alive = layer.scales
    layer.scales, layer.exact = still_alive * 2, layer.exact * 2
    assert_right(experts, *routing)
    still_alive, layer.scales.data, layer.exact = layer.scales.data, layer.scales * 2, layer.exact * 2
    assert_right(experts, *routing)
    still_alive = experts.state_dict(keep_vars=True)
    assert_right(experts._apply(torch.clone), *routing)
    for tensor in still_alive.values():
        tensor.zero_()
    assert_right(experts, *routing)
    experts[2] = copy.deepcopy(other[0])
    assert_right(experts, *routing)
    assert_right(copy.deepcopy(experts), *routing)
    experts.load_state_dict(other.state_dict())
    assert_right(other, *routing, run=lambda _, *routing: grouped(experts, *routing))


def test_nothing_keeps_a_replaced_expert_alive(device):
    experts = block("awq", device)
    grouped(experts, *routed(experts, 1))
    first, last = weakref.ref(experts[0].w1.qweight), weakref.ref(experts[-1].w1.qweight)
    del experts[0]
    gc.collect()
    assert first() is None
    grouped(experts, *routed(experts, 1))
    del experts
    gc.collect()
    assert last() is None


def hook(experts, x, shares):
    experts[3].w2.register_forward_hook(lambda *_: None)


def wrap(experts, x, shares):
    experts[3].w3 = torch.nn.Sequential(experts[3].w3)


def override(experts, x, shares):
    experts[3].w1.forward = torch.relu


def learnt_activation(experts, x, shares):
    for expert in experts:
        expert.act_fn = torch.nn.PReLU().to(x)


class Steered(GatedExpert):
    def forward(self, x):
        return super().forward(x) + 1


class SiLU(torch.nn.Tanh):
    """Only its name is known."""


def subclass(experts, x, shares):
    experts[3].__class__ = Steered


def subclass_of_a_layer(experts, x, shares):
    experts[3].w2.__class__ = type("Doubled", (QuantizedLinear,), {"forward": lambda self, x: 2 * x})


def namesake(experts, x, shares):
    for expert in experts:
        expert.act_fn = SiLU()


def function(experts, x, shares):
    del experts[3].act_fn
    experts[3].act_fn = torch.tanh


def backward_hook(experts, x, shares):
    experts[3].register_full_backward_hook(lambda *_: None)


def input_gradient(experts, x, shares):
    x.requires_grad_()


def router_gradient(experts, x, shares):
    shares.requires_grad_()


REASONS = {
    hook: "hook",
    wrap: "not two or three layers",
    override: "hook",
    learnt_activation: "not packed",
    subclass: "Steered",
    subclass_of_a_layer: "Doubled",
    namesake: "activation is not",
    function: "differ in their activation",
    backward_hook: "hook",
    input_gradient: "gradient",
    router_gradient: "gradient",
}


@pytest.mark.parametrize(("change", "reason"), REASONS.items())
def test_the_kernel_stands_back_and_says_why(change, reason, device):
    experts = block("awq", device)
    x, chosen, shares = routed(experts, 1)
    assert grouped(experts, x, chosen, shares) is not None
    change(experts, x, shares)
    assert grouped(experts, x, chosen, shares) is None
    assert reason in latest_note("experts")


@pytest.mark.parametrize("kind", [GatedExpert, QuantizedLinear, torch.nn.SiLU])
def test_it_stands_back_while_a_class_has_another_forward_or_torch_a_global_hook(kind, device, monkeypatch):
    experts = block("awq", device, count=2, hidden=32, inner=32)
    routing, forward = routed(experts, 1), kind.forward
    assert_right(experts, *routing)
    with monkeypatch.context() as during:
        during.setattr(kind, "forward", functools.wraps(forward)(lambda self, x: 2 * forward(self, x)))
        assert grouped(experts, *routing) is None
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert grouped(experts, *routing) is None
    assert_right(experts, *routing)


def test_an_activations_settings_are_followed(device):
    experts = block("awq", device, count=2, hidden=32, inner=32)
    routing = routed(experts, 1)
    for expert in experts:
        expert.act_fn = torch.nn.LeakyReLU()
    assert_right(experts, *routing)
    experts[1].act_fn.negative_slope = 2
    assert grouped(experts, *routing) is None


def test_a_g_idx_that_is_written_through_its_data_is_followed(device):
    experts, other = (block(kind, device, count=2, hidden=64, inner=64) for kind in ("gptq", "gptq-act-order"))
    routing = routed(experts, 1)
    assert_right(experts, *routing)
    for own, new in zip(experts.buffers(), other.buffers()):
        own.data.copy_(new)
    assert_right(other, *routing, run=lambda _, *routing: grouped(experts, *routing))


def test_the_loop_gives_the_same(device, monkeypatch):
    monkeypatch.delattr(Experts, "use_grouped_kernel", raising=False)
    experts = block("gptq", device)
    assert_right(experts, *routed(experts, 9), run=lambda experts, *routing: experts(*routing))


def test_tensors_whose_shapes_disagree_are_named(device):
    experts = block("awq", device)
    experts[2].w2.scales = experts[2].w2.scales[:1]
    with pytest.raises(ValueError, match="scales has shape"):
        grouped(experts, *routed(experts, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 512])
def test_a_captured_call_follows_new_routing_with_the_same_bits(tokens):
    experts = block("awq", "cuda", count=24, hidden=2048, inner=1408)
    routing, graph = routed(experts, tokens, top_k=4), torch.cuda.CUDAGraph()
    if grouped(experts, *routing) is None and tokens == 512 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("on this GPU the loop is faster")
    with torch.cuda.graph(graph):  # which fails on any synchronisation
        out = grouped(experts, *routing)
    for _ in range(5):
        for captured, new in zip(routing, routed(experts, tokens, top_k=4)):
            captured.copy_(new)
        graph.replay()
        assert torch.equal(out, grouped(experts, *routing))
    assert_right(experts, *routing)


def reapply(experts, patches):
    compat_patches.undo()
    compat_patches.apply()


def switch_back_end(experts, patches):
    patches(COMPAT_PATCHES_KERNELS="torch")
    grouped(experts, *routed(experts, 1))
    patches(COMPAT_PATCHES_KERNELS="auto")


def reload_another_model(experts, patches):
    other = block("gptq", experts[0].w1.qweight.device, count=1)
    other.load_state_dict(other.state_dict())


def reload_in_place(experts, patches):
    experts.load_state_dict(copy.deepcopy(experts.state_dict()))


def hook_and_unhook(experts, patches):
    with experts[1].register_forward_hook(lambda *_: None):
        grouped(experts, *routed(experts, 1))


EVENTS = [reapply, switch_back_end, reload_another_model, reload_in_place, hook_and_unhook]


@pytest.mark.parametrize("event", EVENTS)
def test_the_tables_that_a_capture_has_read_stay_alive(event, patches, device, monkeypatch):
    experts = block("gptq", device, count=2, hidden=32, inner=32)
    routing = routed(experts, 1)
    grouped(experts, *routing)
    with monkeypatch.context() as during:
        during.setattr("compat_patches.layers.moe.is_capturing", lambda x: True)
        grouped(experts, *routing)
    tables = [weakref.ref(table.views[0]) for (table,) in experts._binding._tables]
    event(experts, patches)
    assert_right(experts, *routing)
    gc.collect()
    assert all(table() is not None for table in tables)


@pytest.mark.gpu
@pytest.mark.parametrize("event", EVENTS)
def test_a_live_graph_stays_right(event, patches):
    experts = block("gptq", "cuda")
    routing, graph = routed(experts, 1), torch.cuda.CUDAGraph()
    want = grouped(experts, *routing)
    with torch.cuda.graph(graph):
        out = grouped(experts, *routing)
    event(experts, patches)
    grouped(experts, *routing)
    _in_any_freed_table = [torch.zeros(64, dtype=torch.int64, device="cuda") for _ in range(5000)]
    graph.replay()
    assert torch.equal(out, want)


def test_no_hook_is_left_on_torch(device):
    experts = block("awq", device, count=2, hidden=32, inner=32)
    assert_right(experts, *routed(experts, 1))
    assert not any(
        hooks for name, hooks in vars(torch.nn.modules.module).items() if name.endswith("registration_hooks")
    )
