"""Our kernels go through Triton's private launcher with raw addresses, which nothing checks at run time.

Here the real compiler and C launcher hand them to a stub driver, which reads each parameter by the
compiled kernel's own signature.
"""

import weakref

import pytest
import torch

from ..kernels.calls import packed
from ..oracle import random_weight
from ..stand_in_gpus import launches, on_stand_in_gpus
from .libraries import upstream

K, N, GROUP, ROWS = 1024, 128, 64, 3


def awq_weight(device, monkeypatch):
    upstream("triton")
    from compat_patches.kernels.device import triton_release
    from compat_patches.kernels.triton.formats.tiling import Tiling
    from compat_patches.kernels.triton.runtime import compiled

    if triton_release() not in compiled._PRIVATE_LAUNCHERS:
        pytest.skip("with this Triton, the kernels use its public launcher")
    tiles = Tiling.tiles
    # Each takes seconds to compile.
    monkeypatch.setattr(Tiling, "tiles", lambda *layer: (next(tile for tile in tiles(*layer) if tile.loop != "gemv"),))
    weight = packed(random_weight("awq", K, N, GROUP), torch.randn(N).half())
    tensors = {name: tensor.to(device) for name, tensor in weight.tensors.items()}
    return weight._replace(tensors=tensors, bias=weight.bias.to(device))


def operands_of(weight):
    """The last three are stand-ins."""
    names = ("qweight", "scales", "zeros", "scales", "qweight", "qweight")
    return {f"w{index}": weight.tensors[name] for index, name in enumerate(names)}


def assert_launched(kernel, index, tensors, numbers):
    (launch,) = launches
    assert (launch.kernel, launch.device, launch.loaded_on) == (kernel, index, index)
    assert torch.cuda.current_device() == 0
    assert {tensor.device.index for tensor in tensors.values()} == {index}
    assert launch.arguments == {**{name: tensor.data_ptr() for name, tensor in tensors.items()}, **numbers}


@pytest.mark.parametrize("index", [0, 1])
@on_stand_in_gpus
def test_matmul_arguments_reach_the_driver(index, monkeypatch):
    from compat_patches.kernels.triton.runtime import launcher
    from compat_patches.layers.functional import quantized_linear

    weight = awq_weight(index, monkeypatch)
    x = torch.randn(ROWS, K).half().to(index)
    out = quantized_linear(x, weight)

    weights = {**operands_of(weight), "bias": weight.bias}
    tensors = {"x": x, "out": out, "scratch": launcher._kept_scratch[index, 0], **weights}
    blocks, tiles, splits = launches[0].grid
    numbers = {"M": ROWS, "splits": splits, "has_bias": 1, "N": N, "K": K, "groups": K // GROUP, "period": 1}
    assert_launched("matmul_kernel", index, tensors, numbers)
    assert (blocks, tiles, out.shape) == (1, 1, (ROWS, N))


@pytest.mark.parametrize("index", [0, 1])
@on_stand_in_gpus
def test_dequantize_arguments_reach_the_driver(index, monkeypatch):
    from compat_patches.kernels import WeightSpec, choose_kernel

    weight = awq_weight(index, monkeypatch)
    out = choose_kernel(WeightSpec.of(weight), torch.float16, "auto").kernel.dequantize(weight)

    tensors = {"out": out, **operands_of(weight)}
    assert_launched("dequantize_kernel", index, tensors, {"N": N, "K": K, "groups": K // GROUP, "period": 1})


@on_stand_in_gpus
def test_a_repeated_launch_follows_its_input_and_its_layer(monkeypatch):
    from compat_patches.kernels.triton.matmul.linear import TritonKernel
    from compat_patches.layers.linear import QuantizedLinear

    layer = QuantizedLinear(awq_weight(0, monkeypatch))
    full_calls, matmul = [], TritonKernel.matmul
    monkeypatch.setattr(TritonKernel, "matmul", lambda *args, **kwargs: full_calls.append(1) or matmul(*args, **kwargs))

    def takes_the_short_way(x):
        launches.clear()
        full_calls.clear()
        out = layer(x)
        given = {"out": out, "w0": layer.qweight, "w1": layer.scales, "bias": layer.bias}
        given |= {"x": x} if x.is_contiguous() else {}
        assert {name: launches[0].arguments[name] for name in given} == {k: t.data_ptr() for k, t in given.items()}
        assert (launches[0].arguments["M"], out.shape) == (len(x), (len(x), 1, N))
        return not full_calls

    inputs = [torch.randn(rows, 1, K).half().to(0) for rows in (2, 2, 3, 3)]
    assert list(map(takes_the_short_way, inputs)) == [False, True, False, True]
    assert not takes_the_short_way(torch.randn(3, 2, K).half().to(0)[:, -1:])
    still_alive = layer.scales
    layer.scales = still_alive.clone()
    assert [takes_the_short_way(inputs[0]) for _ in range(2)] == [False, True]
    assert layer(inputs[0].requires_grad_()).requires_grad
    replaced = weakref.ref(layer.qweight)
    layer.qweight = layer.qweight.clone()
    assert replaced() is None and not layer._binding.is_current()
