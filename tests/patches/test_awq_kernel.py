"""autoawq.fast-kernel, through AutoAWQ's own layer, autograd function and launchers."""

import copy
from types import SimpleNamespace

import pytest
import torch

from compat_patches.patches._shared import kernel_choice
from tests.oracle import TOLERANCE, assert_product, relative_error

from .layers import awq_layer
from .libraries import upstream

pytestmark = pytest.mark.usefixtures("patches")


def one_dimension(device):
    layer, weight = awq_layer(128, 128, device=device)
    x = torch.randn(128, device=device).half()
    assert_product(layer(x), x, weight)


def last_token_of_a_batch(device):
    layer, weight = awq_layer(128, 128, bias=True, device=device)
    x = torch.randn(3, 4, 128, device=device).half()[:, -1:]
    assert_product(layer(x), x, weight, layer.bias)


def large_bf16_values(device):
    layer, weight = awq_layer(128, 128, device=device)
    x = torch.randn(1, 2, 128, device=device).bfloat16() * 1e5
    assert_product(layer(x), x, weight)


def group_of_16(device):
    layer, weight = awq_layer(128, 128, 16, device=device)
    x = torch.randn(1, 2, 128, device=device).half()
    assert_product(layer(x), x, weight)


def backward_in_eval_mode(device):
    layer, weight = awq_layer(128, 128, device=device)
    x = torch.randn(2, 1, 3, 128, device=device).half().requires_grad_()
    layer(x).sum().backward()
    assert relative_error(x.grad, weight.dense.sum(1).expand(x.shape)) < TOLERANCE[x.dtype]


FAULTS = [one_dimension, last_token_of_a_batch, large_bf16_values, group_of_16, backward_in_eval_mode]


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_gone_with_the_patch(fault, patches, device):
    for kernels in ("auto", "torch"):
        patches(COMPAT_PATCHES_KERNELS=kernels)
        fault(device)


@pytest.mark.gpu  # without one, upstream's layer fails before it gets to the fault
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_there_without_the_patch(fault, patches):
    patches(COMPAT_PATCHES_DISABLE="autoawq.fast-kernel,autoawq.strided-input")
    layer, _ = awq_layer(128, 128, device="cuda")
    assert layer(torch.randn(1, 2, 128, device="cuda").half()).isfinite().all()
    with pytest.raises((AssertionError, IndexError, RuntimeError, NameError, TypeError)):
        fault("cuda")


def test_launchers_in_both_modules_that_name_them(device):
    _, weight = awq_layer(128, 64, 16, device=device)
    x = torch.randn(128, 3, device=device).half().T
    for module in (upstream("awq.modules.triton.gemm"), upstream("awq.modules.linear.gemm")):
        out = module.awq_gemm_triton(x, weight.qweight, weight.scales, weight.zeros, split_k_iters=8)
        assert_product(out, x, weight)
        assert module.awq_gemm_triton(x[:0], weight.qweight, weight.scales, weight.zeros, 8).shape == (0, 64)
        dense = module.awq_dequantize_triton(weight.qweight, weight.scales, weight.zeros, block_size_x=32)
        assert torch.equal(dense, weight.dense.half())
        with pytest.raises(ValueError, match=r"qweight of shape \(128, 8\) and scales of shape \(7, 64\)"):
            module.awq_dequantize_triton(weight.qweight, weight.scales[:7], weight.zeros)


def test_the_autograd_function_still_returns_three_dimensions(device):
    layer, weight = awq_layer(128, 128, bias=True, device=device)
    x = torch.randn(5, 128, device=device).half()
    function = upstream("awq.modules.linear.gemm").WQLinearMMFunction
    out = function.apply(x, layer.qweight, layer.qzeros, layer.scales, 4, 128, layer.bias, 128)
    assert_product(out, x[None], weight, layer.bias)


def test_reads_what_upstreams_packer_wrote_and_leaves_it_unchanged(device):
    _, weight = awq_layer(128, 64, 64)
    zeros = torch.randint(0, 16, (2, 64))
    codes = torch.randint(0, 16, (128, 64)) - zeros.repeat_interleave(64, 0)
    weight = weight._replace(dense=codes * weight.scales.double().repeat_interleave(64, 0))
    linear = torch.nn.Linear(128, 64, bias=False)
    linear.weight.data = weight.dense.T.float()
    layer_class = upstream("awq.modules.linear.gemm").WQLinear_GEMM
    layer = layer_class.from_linear(linear, 4, 64, scales=weight.scales.float(), zeros=zeros).to(device)
    saved = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    x = torch.randn(2, 128, device=device).half()
    assert_product(layer(x), x, weight)
    torch.testing.assert_close(dict(layer.state_dict()), saved, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_compiled_extension_runs_if_it_is_asked_for_or_ours_cannot(patches, monkeypatch):
    layer, weight = awq_layer(128, 128, device="cuda")
    x = torch.randn(1, 2, 128, device="cuda").half()
    extension = SimpleNamespace(gemm_forward_cuda=lambda x, *rest: torch.full_like(x, 7))
    monkeypatch.setattr(upstream("awq.modules.linear.gemm"), "awq_ext", extension)
    patches(COMPAT_PATCHES_KERNELS="upstream")
    assert (layer(x) == 7).all()
    patches(COMPAT_PATCHES_KERNELS="auto")
    assert_product(layer(x), x, weight)
    monkeypatch.setattr(kernel_choice, "has_fast_kernels", lambda device: False)
    assert (copy.deepcopy(layer)(x) == 7).all()


@pytest.mark.parametrize("variables", [{"KERNELS": "upstream"}, {"DISABLE": "autoawq.fast-kernel,autoawq.cpu"}])
def test_upstreams_triton_kernel_gets_a_contiguous_input(variables, patches, monkeypatch):
    patches(**{f"COMPAT_PATCHES_{name}": value for name, value in variables.items()})
    module, given = upstream("awq.modules.linear.gemm"), []
    monkeypatch.setattr(module, "awq_ext", None)
    monkeypatch.setattr(module, "TRITON_AVAILABLE", True, raising=False)
    monkeypatch.setattr(module, "awq_gemm_triton", lambda x, *_, **__: given.append(x) or x.clone())
    awq_layer(128, 128)[0].to("meta")(torch.empty(3, 4, 128, device="meta").half()[:, -1:])
    assert given[0].is_contiguous()


def test_with_upstreams_kernels_a_layer_is_still_right(patches, device):
    patches(COMPAT_PATCHES_KERNELS="upstream")
    layer, weight = awq_layer(128, 128, device=device)
    assert not hasattr(type(layer), "packed_weight")
    last_tokens = torch.randn(3, 4, 128, device=device).half()[:, -1:]
    assert relative_error(layer(last_tokens), last_tokens.double() @ weight.dense) < 5e-3  # it sums in float16
