"""mixtral-offloading.fast-kernel, through that project's launchers and layer class."""

import importlib
import sys

import pytest
import torch

from tests.oracle import assert_product, random_weight, relative_error

from .layers import mixtral_offloading
from .libraries import upstream

pytestmark = pytest.mark.usefixtures("patches")


@pytest.fixture(params=["look-alike", "checkout"])
def kernels(request, tmp_path, monkeypatch):
    if request.param == "checkout":
        yield mixtral_offloading("triton_kernels")
        return
    (tmp_path / "triton_kernels.py").write_text(
        "".join(
            f"matmul{bits}_kernel_transpose = None\n"
            f"def triton_matmul{bits}_transpose(groupsize, a, qweight, scales, zeros, {width}bias=None):\n"
            "    raise NotImplementedError\n"
            for bits, width in ((2, ""), (3, "N, "), (4, ""))
        )
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("triton_kernels")
    del sys.modules["triton_kernels"]


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_one_group_and_a_ragged_width(kernels, bits, device):
    weight = random_weight("hqq", 72, 44, 44, bits, device=device)
    x, bias = torch.randn(2, 3, 72).to(weight.scales), torch.randn(1, 44).to(weight.scales)
    launch, width = getattr(kernels, f"triton_matmul{bits}_transpose"), {"N": 44} if bits == 3 else {}
    assert_product(launch(44, x, *weight[1:4], bias=bias, **width), x, weight, bias)


@pytest.mark.gpu
def test_upstream_misreads_one_group(patches):
    kernels = mixtral_offloading("triton_kernels")
    if upstream("triton").__version__.startswith("3.1."):
        pytest.skip("upstream's kernel aborts this Triton's compiler")
    patches(COMPAT_PATCHES_DISABLE="mixtral-offloading.fast-kernel")
    weight = random_weight("hqq", 128, 64, 64, device="cuda")
    x = torch.randn(2, 128).to(weight.scales)
    assert relative_error(kernels.triton_matmul4_transpose(64, x, *weight[1:4]), x.double() @ weight.dense) > 0.1


@pytest.mark.parametrize("index", [pytest.param(0, marks=pytest.mark.gpu), pytest.param(1, marks=pytest.mark.two_gpus)])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 16), (3, 64), (4, 64)])
def test_a_tiny_model_of_its_own_layers(bits, group_size, index):
    quantize, layers = upstream("hqq.core.quantize"), mixtral_offloading("custom_layers")
    config = quantize.BaseQuantizeConfig(nbits=bits, group_size=group_size, quant_zero=False, quant_scale=False)
    device = torch.device("cuda", index)
    x = want = torch.randn(5, 128, device=device).half()
    for k, n in ((128, 256), (256, 128)):
        layer = layers.HQQLinearTritonSavable(torch.nn.Linear(k, n, bias=False), config)
        want = torch.relu(want.double() @ layer.dequantize().to(device).double().T).as_subclass(torch.Tensor)
        layer.W_q = layer.W_q.to(device)
        layer.meta |= {name: layer.meta[name].to(device) for name in ("scale", "zero")}
        x = torch.relu(layer(x))
    assert (x.device, type(x), torch.cuda.current_device()) == (device, torch.Tensor, 0)
    assert relative_error(x, want) < 2e-3
