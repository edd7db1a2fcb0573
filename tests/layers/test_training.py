"""The short path that a frozen layer takes in a training step, on the Triton kernels."""

import copy
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from compat_patches.formats.storage.compressed_tensors import CompressedTensorsStorage
from compat_patches.layers.known_code import is_offloaded
from compat_patches.layers.linear import QuantizedLinear
from tests.kernels.calls import packed
from tests.oracle import assert_product, random_weight, relative_error


def frozen_layer(device, bias=None, **options):
    weight = random_weight("gptq", 128, 64, 32, device=device, **options)
    return QuantizedLinear(packed(weight, bias)), weight


@pytest.mark.parametrize(("has_bias", "act_order"), [(False, False), (True, True)])
def test_steps_of_changing_length_and_a_new_weight(device, has_bias, act_order):
    bias = torch.randn(64, device=device).half() if has_bias else None
    layer, weight = frozen_layer(device, bias, act_order=act_order)
    layer.may_sort = True
    for step, length in enumerate((5, 5, 5, 1000, 1000)):  # a fused kernel, then a dense product
        if step == 2:
            other, weight = frozen_layer(device, bias, act_order=act_order)
            layer.load_state_dict(copy.deepcopy(other.state_dict()), assign=True)
        x, grad = (torch.randn(1, length, width, device=device).half() for width in (128, 64))
        out = checkpoint(lambda x: layer(x).clone(), x.requires_grad_(), use_reentrant=False)
        assert_product(out, x, weight, bias)
        out.backward(grad)
        assert relative_error(x.grad, grad.double() @ weight.dense.T) < 2e-3


def test_nothing_is_saved_for_the_backward_pass(device):
    layer, saved = frozen_layer(device)[0], []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        assert layer(torch.randn(1, 5, 128, device=device).half().requires_grad_()).requires_grad
    assert not saved


def step(layer, length, device, between=lambda: None):
    """(x, the output, the output's gradient)."""
    x, grad = (torch.randn(2, length, width, device=device).half() for width in (128, 64))
    out = layer(x.requires_grad_())
    between()
    out.backward(grad)
    return x, out, grad


def assert_step(result, weight):
    x, out, grad = result
    assert_product(out, x, weight)
    assert relative_error(x.grad, grad.double() @ weight.dense.T) < 2e-3


@pytest.mark.parametrize("change", ["replaced", "moved"])
def test_the_backward_pass_uses_the_weight_of_its_forward_pass(device, change):
    layer, weight = frozen_layer(device)
    for name, tensor in layer.named_buffers():
        setattr(layer, name, tensor.clone())

    def change_tensors():
        if change == "replaced":
            layer.load_state_dict(frozen_layer(device)[0].state_dict(), assign=True)
        else:
            old, layer.qweight.data = layer.qweight.data, layer.qweight.clone()
            old.zero_()

    assert_step(step(layer, 5, device), weight)
    assert_step(step(layer, 5, device, change_tensors), weight)


def test_a_bias_that_comes_to_need_a_gradient_gets_it(device):
    layer, _ = frozen_layer(device, torch.randn(64, device=device).half())
    step(layer, 5, device)
    layer.bias.requires_grad_()
    *_, grad = step(layer, 5, device)
    assert relative_error(layer.bias.grad, grad.double().sum((0, 1))) < 2e-3


def test_a_finished_step_keeps_no_weight_alive(device):
    layer = frozen_layer(device)[0]
    step(layer, 1000, device)
    old, layer.qweight = weakref.ref(layer.qweight), layer.qweight.clone()
    assert old() is None


def test_a_layer_that_repacks_for_each_call(device):
    weight = random_weight("gptq", 128, 64, 32, device=device, v2=True)
    stored = {"weight_packed": weight.qweight, "weight_scale": weight.scales, "weight_zero_point": weight.zeros}
    storage = CompressedTensorsStorage(packed(weight).layout, torch.int32, False)
    stored = {name: tensor.T.contiguous() for name, tensor in stored.items()}  # which it may not take over
    layer = QuantizedLinear.of_stored(storage, stored)
    assert_step(step(layer, 5, device), weight)
    assert layer.packed_weight() is None


def test_an_offloaded_layer_with_a_second_hook(device):
    hooks = pytest.importorskip("accelerate.hooks")
    layer, weight = frozen_layer(device, act_order=True)
    hooks.add_hook_to_module(layer, hooks.AlignDevicesHook(device, offload=True, offload_buffers=True))
    hooks.add_hook_to_module(layer, hooks.ModelHook(), append=True)
    assert is_offloaded(layer)
    for _ in range(2):
        assert_step(step(layer, 5, device), weight)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [5, 256, 3000])
@pytest.mark.parametrize("format", ["awq", "gptq", "hqq"])
def test_repeated_launches_on_any_stream_and_under_autocast(format, length):
    weight = random_weight(format, 128, 64, 32, device="cuda")
    layer = QuantizedLinear(packed(weight))
    for _ in range(2):
        assert_step(step(layer, length, "cuda"), weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_step(step(layer, length, "cuda"), weight)
    x = torch.randn(2, length, 128, device="cuda").half().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        out = layer(x)
    assert_product(out, x, weight)
    assert out.mul_(2).requires_grad  # which autograd refuses for a view


@pytest.mark.gpu
@pytest.mark.parametrize("length", [5, 3000])
def test_a_step_takes_the_short_path_and_keeps_no_dense_weight(length, monkeypatch):
    layer, weight = frozen_layer("cuda")
    step(layer, length, "cuda")
    launches = layer._binding.training_launches
    if launches.dequantize is None:
        pytest.skip("this release of Triton has only its public launcher")
    for name in ("matmul", "dequantize"):
        monkeypatch.setattr(launches.kernel, name, None)
    assert_step(step(layer, length, "cuda"), weight)
    before = torch.cuda.memory_allocated()
    step(layer, length, "cuda")
    assert torch.cuda.memory_allocated() == before
