"""A layer notices the writes that call for another kernel, without waiting for the GPU."""

import copy
import ctypes
import gc

import pytest
import torch

from compat_patches.formats.fingerprint import fingerprint
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.layers.moe import bind_experts
from compat_patches.layers.snapshot import Snapshot, tensor_slots
from compat_patches.passes.prepare import prepare
from tests.kernels.calls import packed
from tests.kernels.test_grouped import block
from tests.oracle import TOLERANCE, random_weight, relative_error
from tests.patches.layers import gptq_layer

from .cases import ON_TRITON, Case
from .stored import K, N


def our_gptq_layer(k, n, **options):
    weight = random_weight("gptq", k, n, 64, **options)
    layer = QuantizedLinear(packed(copy.deepcopy(weight)))
    prepare(layer)
    return layer, weight


@pytest.mark.parametrize("watched_as_on_a_gpu", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("build", [our_gptq_layer, gptq_layer])
def test_a_g_idx_that_is_written_behind_torchs_back(build, mode, watched_as_on_a_gpu, patches, device, request):
    if watched_as_on_a_gpu:
        request.getfixturevalue("as_on_a_gpu")
    with mode():
        layer, x = build(128, 128, device=device)[0], torch.randn(1, 128, device=device).half()
        aliases = [tensor.data for tensor in (layer.qweight, layer.scales, layer.qzeros, layer.g_idx)]
        for act_order in (True, True, False):
            layer(x)
            weight = build(128, 128, device=device, act_order=act_order)[1]
            for alias, values in zip(aliases, weight[1:5]):
                alias.copy_(values)
            assert relative_error(layer(x), x.double() @ weight.dense) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("build", [our_gptq_layer, gptq_layer])
def test_a_call_reads_nothing_back_from_the_gpu(build, act_order, as_on_a_gpu, patches, device, monkeypatch):
    layer = build(128, 128, device=device, act_order=act_order)[0]
    inputs = [torch.randn(1, rows, 128, device=device).half() for rows in (1, 1, 2)]
    layer(inputs[0])
    snapshot = Snapshot([layer], tensor_slots(layer))
    layer.g_idx.data_ptr()  # which may have been a write, and was none
    assert snapshot.is_current()
    monkeypatch.setattr(ctypes, "string_at", lambda *_: pytest.fail("g_idx was read"))
    for x in inputs:
        layer(x)
    assert snapshot.is_current()


@pytest.mark.parametrize("watched_as_on_a_gpu", [False, True])
def test_a_bias_of_zeros_counts_once_it_is_written(watched_as_on_a_gpu, device, request):
    if watched_as_on_a_gpu:
        request.getfixturevalue("as_on_a_gpu")
    weight, x = random_weight("gptq", K, N, 32, device=device), torch.randn(1, K, device=device).half()
    layer = QuantizedLinear(packed(weight, torch.zeros(N).to(x)), bias_is_zero=True)
    layer(x)
    assert layer.packed_weight().bias is None
    layer.state_dict()["bias"].data.add_(1)
    assert relative_error(layer(x), x.double() @ weight.dense + 1) < TOLERANCE[x.dtype] and not layer.bias_is_zero


def test_a_snapshot_outlasts_a_write_but_no_change_of_order_or_form(as_on_a_gpu, device):
    """A CUDA graph reads addresses, which stay."""
    case = Case("compressed-tensors-act-order", device, torch.float16)
    layer = case.layer()

    def addresses():
        return [tensor.data_ptr() for name, tensor in layer.packed_weight().tensors.items() if name != "g_idx"]

    gc.collect()  # Triton's interpreter leaves cycles
    before = addresses()
    for change, is_seen in (
        (lambda: layer.weight_packed.bitwise_not_(), False),
        (lambda: layer.load_state_dict(copy.deepcopy(layer.state_dict())), False),
        (lambda: layer.to(device), False),
        (lambda: layer.weight_g_idx.data.copy_(layer.weight_g_idx.flip(0)), True),
        (lambda: layer.load_state_dict(case.make().tensors), True),
        (lambda: layer.weight_packed.lend(), True),
    ):
        snapshot = Snapshot([layer], tensor_slots(layer))
        change()
        assert snapshot.is_current() != is_seen
        assert addresses() == before


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ON_TRITON)
def test_a_cuda_graph_follows_writes_and_no_call_waits_for_the_gpu(kind):
    case, graph = Case(kind, "cuda", torch.float16), torch.cuda.CUDAGraph()
    layer = case.layer()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for rows in (1, 1, 20):
            layer(case.x.repeat(1, rows, 1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        out = layer(case.x)
    layer.load_state_dict((other := case.make()).tensors)
    graph.replay()
    case.check(lambda x: out, other)


@pytest.mark.parametrize("change", ["written", "written and marked again", "swapped for a marked one"])
def test_an_experts_g_idx_is_watched_by_its_mark(change, as_on_a_gpu, device):
    experts, other = block("gptq", device, count=2), block("gptq", device, count=1)[0].w1.g_idx.flip(0)
    binding = bind_experts(experts)
    g_idx, _kept_alive = experts[1].w2.g_idx, experts[1].w2.g_idx.data
    other = other[: len(g_idx)].clone()
    fingerprint(other)
    assert binding.watch.is_current(experts)
    if change.startswith("written"):
        g_idx.data.copy_(other)
    else:
        g_idx.data = other
    if change.endswith("again"):
        fingerprint(g_idx)
    assert not binding.watch.is_current(experts)
