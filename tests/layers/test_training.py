"""The short path that a frozen layer takes in a training step, on the Triton kernels."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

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
    layer.allow_reordering()
    for step, length in enumerate((5, 5, 5, 1000, 1000)):  # a fused kernel, then a dense product
        if step == 2:
            other, weight = frozen_layer(device, bias, act_order=act_order)
            layer.load_state_dict(other.state_dict(), assign=True)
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
