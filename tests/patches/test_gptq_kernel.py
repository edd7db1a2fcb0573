"""auto-gptq.fast-kernel, through auto-gptq's own layer classes."""

import pytest
import torch

from tests.oracle import TOLERANCE, assert_product, pack_stream, relative_error

from .layers import gptq_layer
from .libraries import upstream

pytestmark = pytest.mark.usefixtures("patches")


def post_init(layer, act_order):
    upstream("auto_gptq.modeling._utils").autogptq_post_init(torch.nn.Sequential(layer), use_act_order=act_order)


@pytest.mark.parametrize("back_end", ["cuda", "cuda_old", "triton", "exllama", "exllamav2"])
@pytest.mark.parametrize(("group_size", "act_order"), [(64, True), (-1, False)])
def test_every_back_end_forward_and_backward(back_end, group_size, act_order, patches, device):
    patches(COMPAT_PATCHES_KERNELS="triton")
    layer, weight = gptq_layer(256, 128, group_size, True, back_end, act_order=act_order, device=device)
    packed = layer.qweight.clone()
    post_init(layer, act_order)
    x = torch.randn(2, 3, 256, device=device).half().requires_grad_()
    out = layer(x)
    assert_product(out, x, weight, layer.bias)
    out.sum().backward()
    assert relative_error(x.grad, weight.dense.sum(1).expand(x.shape)) < TOLERANCE[x.dtype]
    assert torch.equal(layer.qweight, packed)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_inverts_upstreams_packer_also_for_a_zero_of_zero(bits, patches, device):
    """The packer stores 0 - 1 as all ones. It spills into the rest of the word, so those zeros come last here."""
    layer, weight = gptq_layer(128, 128, 128, bits=bits)
    zeros = torch.randint(1, 2**bits, (1, 128))
    zeros[:, 31::32] = 0
    weight = weight._replace(dense=(torch.randint(0, 2**bits, (128, 128)) - zeros) * weight.scales.double())
    linear = torch.nn.Linear(128, 128, bias=False)
    linear.weight.data = weight.dense.T.float()
    layer.pack(linear, weight.scales.float().T, zeros.float().T, weight.g_idx)
    assert torch.equal(layer.qzeros, pack_stream((zeros - 1) % 2**bits, bits))

    layer, x = layer.to(device).half(), torch.randn(2, 128, device=device).half()
    assert_product(layer(x), x, weight)
    patches(COMPAT_PATCHES_DISABLE="auto-gptq.fast-kernel")
    assert relative_error(layer(x), x.double() @ weight.dense.to(device)) > 0.01


def test_a_g_idx_out_of_range_is_named(device):
    layer, _ = gptq_layer(256, 128, device=device)
    layer.g_idx[5] = 2
    with pytest.raises(ValueError, match="g_idx holds groups 0 to 2, but scales and qzeros have groups 0 to 1"):
        layer(torch.randn(1, 256, device=device).half())


def test_loading_an_act_order_state_in_inference_mode(device):
    with torch.inference_mode():
        layer, _ = gptq_layer(256, 128, 64, device=device)
        other, weight = gptq_layer(256, 128, 64, act_order=True, device=device)
        x = torch.randn(2, 256, device=device).half()
        layer(x)
        layer.load_state_dict(other.state_dict())
        assert_product(layer(x), x, weight)


def test_fused_attention_with_three_g_idx_stays_upstreams(device):
    layer, weight = gptq_layer(128, 384, back_end="cuda_old", symmetric=True, device=device)
    layer.g_idx = layer.g_idx.repeat(3)
    x = torch.randn(2, 128, device=device).half()
    assert_product(layer(x), x, weight)


def test_the_triton_back_end_has_nothing_to_warm_up(monkeypatch):
    layer, _ = gptq_layer(128, 128, back_end="triton")
    launches = []
    module = upstream("auto_gptq.nn_modules.qlinear.qlinear_triton")
    monkeypatch.setattr(module, "quant_matmul_inference_only_248", lambda *args: launches.append(args))
    layer.device = "cpu"
    type(layer).warmup(layer, seqlen=2)
    assert not launches


@pytest.mark.gpu
def test_a_layer_that_exllama_has_rewritten_stays_with_it(patches):
    pytest.importorskip("exllama_kernels")
    layer, weight = gptq_layer(256, 256, 64, back_end="exllama", act_order=True, symmetric=True, device="cuda")
    packed = layer.qweight.clone()
    model = torch.nn.Sequential(layer)
    patches(COMPAT_PATCHES_KERNELS="upstream")
    upstream("auto_gptq.modeling._utils").autogptq_post_init(model, use_act_order=True)
    assert not torch.equal(layer.qweight, packed)
    patches(COMPAT_PATCHES_KERNELS="triton")
    x = torch.randn(2, 256, device="cuda").half()
    assert relative_error(layer(x), x.double() @ weight.dense) < 5e-3
