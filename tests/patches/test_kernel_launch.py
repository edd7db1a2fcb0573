"""Our kernels go through Triton's private launcher with raw addresses, which nothing checks at run time.

Here the real compiler and C launcher hand them to a stub driver, which reads each parameter by the
compiled kernel's own signature.
"""

import pytest
import torch

from ..oracle import random_weight
from ..stand_in_gpus import launches, on_stand_in_gpus
from .libraries import upstream

K, N, GROUP, ROWS = 1024, 128, 64, 3


def awq_layer(device, monkeypatch):
    upstream("triton")
    from compat_patches.kernels import cards, launch, plan, tiles
    from compat_patches.kernels.layouts import Layout

    if cards.triton_release() not in launch._PRIVATE_LAUNCHERS:
        pytest.skip("with this Triton, the kernels use its public launcher")
    monkeypatch.setattr(plan, "fused_tiles", lambda *layer: tiles.fused_tiles(*layer)[:1])  # each takes seconds
    weight = random_weight("awq", K, N, GROUP)
    return Layout(*weight.layout), *(tensor.to(device) for tensor in (weight.qweight, weight.scales, weight.zeros))


def assert_launched(kernel, index, tensors, numbers):
    (launch,) = launches
    assert (launch.kernel, launch.device, launch.loaded_on) == (kernel, index, index)
    assert torch.cuda.current_device() == 0
    assert {tensor.device.index for tensor in tensors.values()} == {index}
    assert launch.arguments == {**{name: tensor.data_ptr() for name, tensor in tensors.items()}, **numbers}


@pytest.mark.parametrize("index", [0, 1])
@on_stand_in_gpus
def test_matmul_arguments_reach_the_driver(index, monkeypatch):
    from compat_patches.kernels import launch
    from compat_patches.layers.linear import quantized_linear

    layout, qweight, scales, zeros = awq_layer(index, monkeypatch)
    x, bias = torch.randn(ROWS, K).half().to(index), torch.randn(N).half().to(index)
    out = quantized_linear(x, layout, qweight, scales, zeros, None, bias)

    weights = {"qweight": qweight, "scales": scales, "zeros": zeros, "g_idx": scales, "bias": bias}
    tensors = {"x": x, "out": out, "scratch": launch._kept_scratch[index, 0], **weights}
    blocks, tiles, splits = launches[0].grid
    numbers = {"M": ROWS, "splits": splits, "has_bias": 1, "N": N, "K": K, "groups": K // GROUP, "period": 1}
    assert_launched("matmul_kernel", index, tensors, numbers)
    assert (blocks, tiles, out.shape) == (1, 1, (ROWS, N))


@pytest.mark.parametrize("index", [0, 1])
@on_stand_in_gpus
def test_dequantize_arguments_reach_the_driver(index, monkeypatch):
    from compat_patches.kernels import dispatch

    layout, qweight, scales, zeros = awq_layer(index, monkeypatch)
    out = dispatch.dequantize(layout, qweight, scales, zeros, None, torch.float16)

    tensors = {"out": out, "qweight": qweight, "scales": scales, "zeros": zeros, "g_idx": scales}
    assert_launched("dequantize_kernel", index, tensors, {"N": N, "K": K, "groups": K // GROUP, "period": 1})
