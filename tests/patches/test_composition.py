"""The patched layers give the eager answer under everything that torch and accelerate do to a module."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.func import functional_call

from compat_patches.kernels.device import triton_release
from compat_patches.kernels.triton.runtime.compiled import _PRIVATE_LAUNCHERS
from tests.oracle import assert_product

from .layers import awq_layer, gptq_layer
from .libraries import upstream

K, N = 2048, 256  # deep enough to be split, so that scratch memory is in play
KINDS = {
    "awq": lambda device: awq_layer(K, N, bias=True, device=device),
    "gptq": lambda device: gptq_layer(K, N, bias=True, device=device),
    "act-order": lambda device: gptq_layer(K, N, bias=True, device=device, act_order=True),
}


@pytest.fixture(params=KINDS)
def build(request, patches, device):
    if device == "cpu":
        patches(COMPAT_PATCHES_KERNELS="torch")  # the interpreter adds nothing here but time
    return KINDS[request.param]


@pytest.fixture
def case(build, device):
    """A layer, an input, and the checked eager answer."""
    layer, weight = build(device)
    x = torch.randn(1, 2, K, device=device).half()
    want = layer(x)
    assert_product(want, x, weight, layer.bias)
    assert torch.equal(layer(x), want)
    if device == "cuda" and triton_release() in _PRIVATE_LAUNCHERS:
        assert layer._binding.last_launch  # so the tests' own calls repeat this launch
    return layer, x, want


def captured(layer, x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [layer(x) for _ in range(20)]
    return graph, outs


def test_compile_fullgraph_with_dynamic_rows_and_backward(case, device):
    layer, x, want = case
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert torch.equal(compiled(x), want)
    longer = torch.randn(1, 9, K).to(x)
    assert torch.equal(compiled(longer), layer(longer))
    gradients = [torch.autograd.grad(run(x.requires_grad_()).sum(), x)[0] for run in (compiled, layer)]
    torch.testing.assert_close(*gradients)


@pytest.mark.gpu
def test_compile_with_cuda_graphs(case):
    layer, x, want = case
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        assert all(torch.equal(compiled(x), want) for _ in range(4))


def test_fx_and_jit_tracing(case):
    layer, x, _ = case
    other = torch.randn_like(x)
    for traced in (torch.fx.symbolic_trace(layer), torch.jit.trace(layer, x, check_trace=False)):
        assert torch.equal(traced(other), layer(other))


@pytest.mark.gpu
def test_two_graphs_replay_at_once_on_new_inputs(case):
    layer, x, _ = case
    inputs = [x.clone(), x.clone()]
    graphs = [captured(layer, each) for each in inputs]
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(20):
        wants = [layer(each.normal_()) for each in inputs]
        torch.cuda.synchronize()
        for stream, (graph, _) in zip(streams, graphs):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(out, want) for (_, outs), want in zip(graphs, wants) for out in outs)


@pytest.mark.gpu
def test_capture_without_a_first_call(build):
    layer, weight = build("cuda")
    x = torch.randn(1, K, device="cuda").half()
    x @ x.T  # a kernel that has never been checked leaves the product to cuBLAS, which cannot start in a capture
    graph, outs = captured(layer, x)
    graph.replay()
    assert_product(outs[-1], x, weight, layer.bias)


@pytest.mark.gpu
def test_no_host_synchronisation_and_no_compiling_after_the_first_call(case, monkeypatch):
    layer, x, _ = case
    monkeypatch.setattr(upstream("triton.compiler.compiler").CompiledKernel, "__init__", None)
    inputs = [torch.randn(rows, K).to(x) for rows in (1, 9, 16, 17, 40, 100, 129, 600, 2000)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert [len(layer(each)) for each in inputs] == list(map(len, inputs))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("side_streams", [False, True])
def test_two_threads(side_streams, case):
    layer, x, _ = case
    inputs = [torch.randn(rows, K).to(x) for rows in (1, 7)]
    wants = [layer(each).cpu() for each in inputs]

    def work(each):
        with torch.cuda.stream(torch.cuda.Stream() if side_streams else None):
            return torch.stack([layer(each) for _ in range(500)]).cpu()

    with ThreadPoolExecutor(2) as pool:
        assert all((outs == want).all() for outs, want in zip(pool.map(work, inputs), wants))


@pytest.mark.gpu
def test_a_repeated_call_follows_the_stream_and_steps_aside_for_a_capture(case):
    layer, x, want = case
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)  # a launch on the default stream would read zeros
        late.copy_(x)
        outs = [layer(late) for _ in range(3)]
        with torch.cuda.graph(graph, stream=side):
            outs.append(layer(late))
        graph.replay()
    side.synchronize()
    assert all(torch.equal(out, want) for out in [*outs, layer(x)])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_repeated_call_returns_an_ordinary_tensor(mode, case):
    layer, x, want = case
    with mode():
        outs = [layer(x) for _ in range(3)]
        assert len({out.data_ptr() for out in outs}) == 3
        assert outs[-1].stride() == want.stride()
        assert outs[-1].is_inference() == torch.is_inference_mode_enabled()


@pytest.mark.two_gpus
def test_second_gpu(case):
    layer, x, want = case
    many = torch.randn(1000, K).to(x)
    want_many = layer(many)
    layer.to("cuda:1")
    for given, expected in ((x, want), (x, want), (many, want_many)):
        out = layer(given.to("cuda:1"))
        assert (out.device.index, torch.cuda.current_device()) == (1, 0)
        assert torch.equal(out.cpu(), expected.cpu())
    with pytest.raises(RuntimeError, match="the input is on cuda:0 and qweight is on cuda:1"):
        layer(x)


def test_offload_hooks(case, device):
    layer, x, want = case
    model = torch.nn.Sequential(layer.cpu())
    upstream("accelerate").cpu_offload(model, torch.device(device), offload_buffers=True)
    assert all(torch.equal(model(x), want) for _ in range(2))
    assert layer.qweight.is_meta


def test_to_another_dtype_and_device(build, device):
    layer, weight = build(device)
    x = torch.randn(2, K, device=device).half()
    layer(x)
    for target in ("cpu", device, torch.float32, torch.bfloat16):
        layer, x = layer.to(target), x.to(target)
        assert_product(layer(x), x, weight, layer.bias)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_after_a_first_call(assign, case, device):
    layer, x, _ = case
    other, weight = KINDS["act-order" if hasattr(layer, "g_idx") else "awq"](device)
    assert_product(functional_call(layer, other.state_dict(), x), x, weight, other.bias)
    layer.load_state_dict(other.state_dict(), assign=assign)
    assert_product(layer(x), x, weight, other.bias)


def test_copies_are_independent(case):
    layer, x, want = case
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    layer.qweight.zero_()
    assert all(torch.equal(each(x), want) for each in copies)
