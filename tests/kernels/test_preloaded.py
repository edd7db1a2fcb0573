"""The loop for one row of a decoding step, against the float64 oracle."""

import pytest
import torch

from compat_patches.kernels.device import GpuInfo, gpu_info
from compat_patches.kernels.triton.matmul.merged import MergedLinear
from compat_patches.kernels.triton.matmul.plan import Plan
from compat_patches.kernels.triton.runtime.fixed_weights import fixed_weights
from compat_patches.kernels.triton.runtime.launcher import Device
from compat_patches.kernels.triton.runtime.postponed import postponing
from compat_patches.layers.moe import grouped_forward
from tests.oracle import assert_product, random_weight

from .calls import linear, packed
from .test_grouped import assert_right, block, routed

BF16 = {"dtype": torch.bfloat16}
# The interpreter takes a second for each step of a program, so it gets only the first few.
CASES = {
    "gptq-five-steps": ("gptq", 2176, 32, 128, {}),
    "awq-ragged": ("awq", 320, 48, 64, BF16),
    "gptq-group-32-v2": ("gptq", 224, 32, 32, {"v2": True, **BF16}),
    "float-zeros": ("float-zeros", 128, 32, 64, {}),
}
LARGE_CASES = {
    "awq-split": ("awq", 14336, 4096, 128, {}),
    "awq-wide": ("awq", 2560, 19456, 128, {}),
    "awq-one-group": ("awq", 1216, 400, 1216, BF16),
    "gptq-wide": ("gptq", 4096, 28672, 128, {}),
    "gptq-long": ("gptq", 14336, 1024, 128, BF16),
    "gptq-group-96": ("gptq", 2880, 2880, 96, {"symmetric": True}),
    "gptq-one-group": ("gptq", 1056, 96, 1056, {}),
    "float-zeros-bf16": ("float-zeros", 4096, 1024, 32, BF16),
}


@pytest.fixture
def loops(device, monkeypatch, fresh_kernels):
    """The loop of each product that is launched."""
    if not gpu_info(torch.empty(0, device=device).device).unpacks_in_registers:
        pytest.skip("the preloaded loop needs Ampere and Triton 3.5")
    seen, run = [], Plan.run
    monkeypatch.setattr(GpuInfo, "has_preloaded_loop", True)
    monkeypatch.setattr(Plan, "run", lambda *args: seen.append(getattr(args[1].tile, "loop", "")) or run(*args))
    return seen


def test_a_trial_run_does_without_the_loop_and_then_loads_all_its_variants_at_once(loops, device, monkeypatch):
    weights = [random_weight("gptq", 128, 32, 32, device=device), random_weight("awq", 320, 48, 64, device=device)]
    inputs = [torch.randn(1, len(weight.dense)).to(weight.scales) for weight in weights]
    builds, build = [], Device.build

    def multiply():
        loops.clear()
        for x, weight in zip(inputs, weights):
            assert_product(linear(x, weight), x, weight)
        return loops.count("preloaded")

    multiply()
    monkeypatch.setattr(Device, "build", lambda *args: builds.append(len(args[1])) or build(*args))
    with fixed_weights():
        with postponing():
            assert multiply() == 0
        assert multiply() == 2 and builds == [2]


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(each, marks=pytest.mark.gpu) for each in LARGE_CASES)])
def test_one_row(case, loops, device):
    """The inputs are positive, so that the zero points must cancel large sums, and one is an outlier."""
    *sizes, options = (CASES | LARGE_CASES)[case]
    weight = random_weight(*sizes, device=device, **options)
    x, bias = torch.randn(1, sizes[1]).abs().to(weight.scales), torch.randn(sizes[2]).to(weight.scales)
    x[0, 5] = 60
    with fixed_weights():
        assert_product(linear(x, weight, bias), x, weight, bias)
    assert loops == ["preloaded"]


@pytest.mark.parametrize("format", [pytest.param("awq", marks=pytest.mark.gpu), "gptq"])
def test_merged_layers(format, loops, device):
    weights = [random_weight(format, 128, n, 64, device=device) for n in (64, 32)]
    x = torch.randn(1, 128).to(weights[0].scales)
    with fixed_weights():
        outputs = MergedLinear(held := list(map(packed, weights)))(x).split([64, 32], -1)
    for got, weight in zip(outputs, weights):
        assert_product(got, x, weight)
    assert loops == ["preloaded"] and held


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gptq", "float-zeros"])
@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (1, 8), (2, 4)])
def test_experts_in_a_graph_follow_each_routing(kind, tokens, top_k, loops, device):
    """The second product reads the routing ahead of its wait."""
    experts, graph = block(kind, device, count=16, hidden=1152, inner=320, bias=True), torch.cuda.CUDAGraph()
    x, chosen, shares = routed(experts, tokens, top_k)
    from_earlier_kernel = torch.zeros_like(chosen)

    def step():
        return grouped_forward(experts, x, from_earlier_kernel + 0, shares)

    with fixed_weights():
        step()
        with torch.cuda.graph(graph):
            out = step()
    for _ in range(20):
        from_earlier_kernel.copy_(routed(experts, tokens, top_k)[1])
        assert_right(experts, x, from_earlier_kernel, shares, run=lambda *_: graph.replay() or out)
    assert set(loops) == {"preloaded"}


@pytest.mark.parametrize("kind", ["not vouched for", "padded", "not contiguous"])
def test_a_weight_that_the_last_kernel_may_have_written_is_not_read_early(kind, loops, device):
    weight = random_weight("gptq", 128, 40 if kind == "padded" else 32, 64, device=device)
    if kind == "not contiguous":
        weight = weight._replace(qweight=weight.qweight.T.contiguous().T)
    x = torch.randn(1, 128).to(weight.scales)
    with fixed_weights(kind != "not vouched for"):
        assert_product(linear(x, weight), x, weight)
    assert loops and "preloaded" not in loops
