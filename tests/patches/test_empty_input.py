import functools
from types import SimpleNamespace

import pytest
import torch

from compat_patches.patches._shared.guards import on_device_of_input, skipping_empty_input

from ..oracle import load_into, random_weight
from ..stand_in_gpus import on_stand_in_gpus
from .libraries import upstream

K, N = 128, 256
SHAPES = [(0, K), (0, 3, K), (2, 0, K), (2, 3, 0, K)]
KERNELS = "*.fast-kernel"  # they return early too
AWQ = {
    "gemm": "GEMM",
    "gemv": "GEMV",
    "gemv_fast": "GEMVFast",
    "exllama": "Exllama",
    "exllamav2": "ExllamaV2",
    "marlin": "Marlin",
    "gemm_ipex": "IPEX",
}
GPTQ = ("cuda", "cuda_old", "triton", "exllama", "exllamav2", "marlin", "qigen")


class BackEndReached(Exception):
    pass


class Unreachable:
    """Stands for an extension, or for one of its functions."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args, **kwargs):
        raise BackEndReached


def replace_back_ends(module, monkeypatch, names):
    for name in names:
        monkeypatch.setattr(module, name, Unreachable(), raising=False)


def awq_layer(back_end, monkeypatch):
    module = upstream(f"awq.modules.linear.{back_end}")
    replace_back_ends(module, monkeypatch, ("awq_ext", "awq_v2_ext", "exl_ext", "exlv2_ext", "marlin_cuda"))
    monkeypatch.setattr(module, "IPEX_INSTALLED", True, raising=False)
    layer = getattr(module, f"WQLinear_{AWQ[back_end]}")(4, 128, K, N, True, "cpu")
    vars(layer).update(q4=1, q_handle=1, workspace=1, init_ipex=True, ipex_linear=Unreachable())  # as set-up would
    return layer


def gptq_layer(back_end, monkeypatch):
    module = upstream(f"auto_gptq.nn_modules.qlinear.qlinear_{back_end}")
    functions = ("QuantLinearInferenceOnlyFunction", "q4_matmul", "gemm_half_q_half")
    replace_back_ends(module, monkeypatch, (*functions, "autogptq_marlin_cuda", "qinfer"))
    monkeypatch.setattr(module, "params", {(K, N): (32, 32)}, raising=False)  # qigen would run a solver for these
    layer = module.QuantLinear(4, 128, K, N, True).to("cuda:0")
    vars(layer).update(q4=1, width=N, autogptq_cuda_available=True, autogptq_cuda=Unreachable())
    return layer


def check_empty_inputs(layer, device, patches, patch_id):
    patches(COMPAT_PATCHES_DISABLE=KERNELS)
    for shape in SHAPES:
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            out = layer(torch.empty(shape, dtype=dtype, device=device))
            assert (out.shape, out.dtype, out.device) == ((*shape[:-1], N), dtype, torch.device(device))
        x = torch.empty(shape, requires_grad=True)
        layer(x).sum().backward()
        assert x.grad.shape == shape
    with pytest.raises(BackEndReached):
        layer(torch.ones(1, 1, K, dtype=torch.float16, device=device))

    patches(COMPAT_PATCHES_DISABLE=f"{KERNELS},{patch_id}")
    with pytest.raises(BackEndReached):
        layer(torch.empty(2, 0, K, dtype=torch.float16, device=device))


@pytest.mark.parametrize("back_end", AWQ)
@on_stand_in_gpus
def test_awq_back_ends_are_not_reached(back_end, patches, monkeypatch):
    check_empty_inputs(awq_layer(back_end, monkeypatch), "cpu", patches, "autoawq.empty-input")


@pytest.mark.parametrize("back_end", GPTQ)
@on_stand_in_gpus
def test_gptq_back_ends_are_not_reached(back_end, patches, monkeypatch):
    device = "cpu" if back_end == "qigen" else "cuda:0"
    check_empty_inputs(gptq_layer(back_end, monkeypatch).to(device), device, patches, "auto-gptq.empty-input")


@on_stand_in_gpus
def test_an_empty_input_of_the_wrong_width_is_left_to_upstream(patches, monkeypatch):
    with pytest.raises(BackEndReached):
        awq_layer("gemv", monkeypatch)(torch.empty(0, K // 2))


def traceable_layer(library, monkeypatch):
    """A real layer whose extension is a function that tracers can follow."""

    def product(x, *rest):
        return x.sum(-1, keepdim=True) * torch.ops.aten.ones([N])

    if library == "awq":
        module = upstream("awq.modules.linear.gemv_fast")
        extension = SimpleNamespace(gemm_forward_cuda_prefill=product, gemv_forward_cuda_decode=product)
        monkeypatch.setattr(module, "awq_v2_ext", extension)
        return module.WQLinear_GEMVFast(4, 128, K, N, False, "cpu")
    module = upstream("auto_gptq.nn_modules.qlinear.qlinear_cuda_old")
    return load_into(module.QuantLinear(4, 128, K, N, False), random_weight("gptq", K, N, 128, dtype=torch.float32))


@pytest.mark.parametrize("library", ["awq", "gptq"])
def test_a_layer_compiles_into_one_graph(library, patches, monkeypatch):
    patches(COMPAT_PATCHES_DISABLE=KERNELS)
    layer, x = traceable_layer(library, monkeypatch), torch.randn(8, 2, K)
    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))


class Dense(torch.nn.Linear):
    """Upstream's layers branch on shapes, which stops a tracer with or without the wrappers."""

    forward = functools.wraps(torch.nn.Linear.forward)(
        skipping_empty_input("in_features", "out_features")(on_device_of_input(torch.nn.Linear.forward))
    )


def test_fx_traces_through_the_wrappers():
    layer = Dense(K, N)
    traced = torch.fx.symbolic_trace(torch.nn.Sequential(layer))
    assert torch.nn.functional.linear in [node.target for node in traced.graph.nodes]
    for x in (torch.randn(3, K), torch.empty(0, K)):
        assert torch.equal(traced(x), layer(x))


def test_rows_that_depend_on_data_compile_into_one_graph():
    layer = Dense(K, N)

    def chosen_rows(x):
        return layer(x[x[:, 0] > 0])

    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(chosen_rows, backend="eager", fullgraph=True)
        for x in (torch.randn(6, K), -torch.ones(6, K)):
            assert torch.equal(compiled(x), chosen_rows(x))
