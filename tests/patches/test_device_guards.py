"""Triton launches on cuda:1 while cuda:0 is current. Each guard is shown alone, since they overlap."""

import importlib
import inspect
import os
import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import _pop_mode_temporarily

import compat_patches

from ..oracle import load_into, random_weight, relative_error
from ..stand_in_gpus import launches, on_stand_in_gpus
from .libraries import upstream

POINTER_ERROR = "cannot be accessed from Triton"
FORMS = ("plain", "keywords", "reinterpreted", "heuristic", "autotuned")
LOOK_ALIKE = Path(__file__).with_name("offloading_look_alike.py")


def all_but(patch_id):
    return ",".join(status.id for status in compat_patches.status() if status.id != patch_id)


def doubling():
    upstream("triton")
    return importlib.import_module(".doubling", __package__)


def check_any_kernel(patches):
    x = torch.randn(20).to("cuda:1")
    for form in FORMS:
        assert torch.equal(doubling().double(form, x), 2 * x), form
        assert torch.cuda.current_device() == 0
    patches(COMPAT_PATCHES_DISABLE="triton.device-guard")
    for form in FORMS:
        with pytest.raises(ValueError, match=POINTER_ERROR):
            doubling().double(form, x)


def check_compiled_kernel(device):
    kernel, x = doubling().plain, torch.randn(20, device=device)

    def double(x):
        out = torch.empty_like(x)
        kernel[(1,)](x, out, 20, 32)
        return out + 1

    assert torch.equal(torch.compile(double, fullgraph=True)(x), 2 * x + 1)


@on_stand_in_gpus
def test_any_kernel_launches_where_its_tensors_are(patches):
    check_any_kernel(patches)
    assert [(launch.device, launch.loaded_on) for launch in launches] == [(1, 1)] * (len(FORMS) + 2)  # 2 benchmarks


@pytest.mark.two_gpus
def test_any_kernel_launches_where_its_tensors_are_on_real_gpus(patches):
    check_any_kernel(patches)


@pytest.mark.two_gpus
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_a_kernel_compiles_into_one_graph_on_real_gpus(patches, device):
    check_compiled_kernel(device)


@on_stand_in_gpus
def test_the_current_device_is_restored_after_an_exception():
    def grid(settings):
        raise KeyError(f"on device {torch.cuda.current_device()}")

    x = torch.ones(20, device="cuda:1")
    with pytest.raises(KeyError, match="on device 1"):
        doubling().plain[grid](x, x, 20, 32)
    assert torch.cuda.current_device() == 0


@on_stand_in_gpus
def test_host_tensors_still_get_upstreams_error():
    with pytest.raises(ValueError, match=POINTER_ERROR):
        doubling().double("plain", torch.ones(20))


@on_stand_in_gpus
def test_one_gpu_gets_upstreams_own_launcher(monkeypatch):
    kernel, jit = doubling().plain, upstream("triton.runtime.jit")
    assert inspect.getfile(kernel[(1,)]) != jit.__file__
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert inspect.getfile(kernel[(1,)]) == jit.__file__


@on_stand_in_gpus
def test_torch_compile_captures_a_kernel_as_it_does_without_the_guard(patches, monkeypatch):
    kernel, graphs = doubling().plain, []
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)

    def double(x):
        kernel[(1,)](x, x, 20, 32)

    def record(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
        return lambda *inputs: ()

    for disabled in ("", "triton.device-guard"):
        patches(COMPAT_PATCHES_DISABLE=disabled)
        torch.compiler.reset()
        with _pop_mode_temporarily():
            torch.compile(double, backend=record, fullgraph=True)(torch.ones(20))
    assert graphs == [["triton_kernel_wrapper_mutation"]] * 2


def awq_calls(monkeypatch):
    """AutoAWQ's two launchers and its layer on cuda:1, each with the value that it should give."""
    gemm, linear = upstream("awq.modules.triton.gemm"), upstream("awq.modules.linear.gemm")
    if "torch.cuda.device(" in inspect.getsource(gemm):
        pytest.skip("this AutoAWQ guards its own launches")
    monkeypatch.setattr(linear, "TRITON_AVAILABLE", True, raising=False)
    weight, x = random_weight("awq", 256, 32, 64), torch.randn(1, 3, 256).half()
    layer = load_into(linear.WQLinear_GEMM(4, 64, 256, 32, False, "cpu"), weight).to("cuda:1").eval()
    rows, packed, product = x.to("cuda:1"), (layer.qweight, layer.scales, layer.qzeros), x.double() @ weight.dense
    return [
        (lambda: gemm.awq_dequantize_triton(*packed), weight.dense),
        (lambda: gemm.awq_gemm_triton(rows[0], *packed, split_k_iters=8), product[0]),
        (lambda: layer(rows), product),
    ]


@on_stand_in_gpus
def test_awq_fails_on_the_second_gpu_without_a_guard(patches, monkeypatch):
    patches(COMPAT_PATCHES_DISABLE="*")
    for call, _ in awq_calls(monkeypatch):
        with pytest.raises(ValueError, match=POINTER_ERROR):
            call()


@pytest.mark.parametrize("guard", ["autoawq.device-guard", "triton.device-guard"])
@on_stand_in_gpus
def test_either_guard_alone_cures_awq(guard, patches, monkeypatch):
    patches(COMPAT_PATCHES_DISABLE=all_but(guard))
    for call, want in awq_calls(monkeypatch):
        got = call()
        assert (got.device, torch.cuda.current_device()) == (torch.device("cuda:1"), 0)
        assert relative_error(got.cpu(), want) < 5e-3  # upstream's kernel sums in fp16
    assert [launch.device for launch in launches] == [1, 1, 1]


def import_anew(name, root, monkeypatch):
    monkeypatch.syspath_prepend(root)
    for stale in ("src", "src.triton_kernels", "triton_kernels"):
        sys.modules.pop(stale, None)
    return importlib.import_module(name)


def import_source(name, source, root, monkeypatch):
    path = root.joinpath(*name.split(".")).with_suffix(".py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    return import_anew(name, root, monkeypatch)


def check_offloading(patches, calls):
    patches(COMPAT_PATCHES_DISABLE=all_but("mixtral-offloading.device-guard"))
    for call, want in calls:
        got = call()
        assert (got.device, torch.cuda.current_device()) == (torch.device("cuda:1"), 0)
        assert relative_error(got.cpu(), want) < 5e-3
    # The guard on every Triton launch cannot help, because the output is already on the wrong GPU.
    for disabled in ("*", all_but("triton.device-guard")):
        patches(COMPAT_PATCHES_DISABLE=disabled)
        for call, _ in calls:
            with pytest.raises(ValueError, match=POINTER_ERROR):
                call()


@pytest.mark.parametrize("name", ["src.triton_kernels", "triton_kernels"])
@on_stand_in_gpus
def test_offloading_look_alike(name, patches, monkeypatch, tmp_path):
    module, x = import_source(name, LOOK_ALIKE.read_text(), tmp_path, monkeypatch), torch.randn(20)
    a = x.to("cuda:1")
    calls = [
        (lambda: module.triton_matmul2_transpose(64, a, a, a, a), 2 * x),
        (lambda: module.triton_matmul3_transpose(64, a, a, a, a, 20), 2 * x),
        (lambda: module.triton_matmul4_transpose(groupsize=64, a=a, qweight=a, scales=a, zeros=a), 2 * x),
    ]
    check_offloading(patches, calls)


@pytest.mark.skipif("MIXTRAL_OFFLOADING" not in os.environ, reason="MIXTRAL_OFFLOADING names no checkout")
@on_stand_in_gpus
def test_offloading_checkout(patches, monkeypatch):
    module = import_anew("src.triton_kernels", os.environ["MIXTRAL_OFFLOADING"], monkeypatch)
    x = torch.randn(2, 64).half()

    def case(bits):
        weight = random_weight("hqq", 64, 128, 64, bits)
        tensors = [tensor.to("cuda:1") for tensor in (x, weight.qweight, weight.scales, weight.zeros)]
        name, width = f"triton_matmul{bits}_transpose", [128] * (bits == 3)
        return lambda: getattr(module, name)(64, *tensors, *width), x.double() @ weight.dense

    check_offloading(patches, [case(bits) for bits in (2, 3, 4)])


@pytest.mark.parametrize("name", ["src.triton_kernels", "triton_kernels"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("triton_matmul2_", "triton_other_"), ("groupsize", "blocksize"), ("matmul3_kernel", "other_kernel")],
)
@on_stand_in_gpus
def test_another_projects_module_is_untouched(name, ours, theirs, monkeypatch, tmp_path):
    module = import_source(name, LOOK_ALIKE.read_text().replace(ours, theirs), tmp_path, monkeypatch)
    functions = [value for value in vars(module).values() if inspect.isfunction(value)]
    assert [function.__code__.co_filename for function in functions] == [module.__file__] * 4
