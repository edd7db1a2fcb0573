"""A layer with act-order sorts its rows, computes the same, and gives back the checkpoint's tensors."""

import copy
import pickle

import pytest
import torch
from torch import nn

from compat_patches.formats import OUTPUTS, GptqLayout, SortedGptqLayout
from compat_patches.kernels.triton.matmul.merged import MergedLinear
from compat_patches.kernels.triton.matmul.weight_table import NotGroupable
from compat_patches.kernels.triton.ops.gather import Gather
from compat_patches.layers.experts import Experts, GatedExpert
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.passes.prepare import prepare
from compat_patches.passes.shard import hand_to_fsdp
from tests.kernels.calls import packed
from tests.oracle import assert_product, random_weight, relative_error
from tests.patches.layers import gptq_layer


def act_order(device, k=128, n=64, group_size=32, bits=4):
    return random_weight("gptq", k, n, group_size, bits, device=device, act_order=True)


def called(layer, device):
    prepare(layer.eval())
    layer(torch.randn(1, layer.in_features, device=device).half())
    return layer


def sorted_layer(weight, bias=None):
    layer = QuantizedLinear(packed(copy.deepcopy(weight), bias))
    assert isinstance(called(layer, weight.qweight.device).packed_weight().layout, SortedGptqLayout)
    return layer


def check(layer, weight, rows=(1,), bias=None):
    x = torch.randn(*rows, len(weight.dense), device=layer.scales.device).half()
    assert_product(layer(x), x, weight, bias)


def tensors_of(weight):
    return {"qweight": weight.qweight, "scales": weight.scales, "qzeros": weight.zeros, "g_idx": weight.g_idx}


def assert_state(layer, expected):
    state = layer.state_dict()
    assert list(state) == list(expected)
    for name, tensor in expected.items():
        assert state[name].dtype == tensor.dtype and torch.equal(state[name].cpu(), tensor.cpu()), name


@pytest.mark.parametrize(
    ("k", "n", "group_size", "bits"), [(256, 64, 128, 4), (160, 32, 64, 3), (64, 32, 32, 8), (100, 40, 32, 2)]
)
def test_products_and_tensors(k, n, group_size, bits, device):
    weight, bias = act_order(device, k, n, group_size, bits), torch.randn(n, device=device).half()
    layer = sorted_layer(weight, bias)
    for rows in [(1, 1), (1, 1), (3, 4), *([(128,), (1000,)] if device == "cuda" else [])]:
        check(layer, weight, rows, bias)
    assert layer(torch.empty(0, k, device=device).half()).shape == (0, n)
    assert relative_error(layer.weight.T, weight.dense) < 5e-4
    assert_state(layer, {**tensors_of(weight), "bias": bias})


@pytest.mark.parametrize(("rows", "width"), [(1, 1100), (2, 600), (33, 100), (33, 4104), (33, 14336), (33, 40000)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_gather(rows, width, dtype, device):
    x, order = torch.randn(rows, width, device=device).to(dtype), torch.randperm(width, device=device)
    assert torch.equal(Gather(width, dtype, x.device)(x, order.int()), x[:, order])


@pytest.mark.slow
def test_gradients_tracing_and_plain_torch(device, patches):
    torch.compiler.reset()  # earlier tests count towards its limit on recompilations
    weight = act_order(device)
    layer, x = sorted_layer(weight), torch.randn(3, 128, device=device).half()
    for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        given, grad = x.clone().requires_grad_(), torch.randn(3, 64, device=device).half()
        out = run(given)
        out.backward(grad)
        assert_product(out, x, weight)
        assert relative_error(given.grad, grad.double() @ weight.dense.T) < 8e-4
    patches(COMPAT_PATCHES_KERNELS="torch")
    check(layer, weight, (1,))
    check(layer, weight, (100,))


@pytest.mark.parametrize("assign", [False, True])
def test_another_state_is_loaded(assign, device):
    layer, other = sorted_layer(act_order(device)), act_order(device)
    layer.load_state_dict(sorted_layer(other).state_dict(), assign=assign)
    check(layer, other)
    assert isinstance(layer.packed_weight().layout, SortedGptqLayout)
    codes = layer.qweight
    assert layer.load_state_dict({}, strict=False).missing_keys == list(tensors_of(other)) and layer.qweight is codes
    plain = random_weight("gptq", 128, 64, 32, device=device)
    layer.load_state_dict(tensors_of(plain), assign=assign)
    check(layer, plain)
    assert_state(layer, tensors_of(plain))


def test_copies_moves_and_fsdp(device):
    weight = act_order(device)
    weight = weight._replace(g_idx=weight.g_idx.long())
    layer = sorted_layer(weight)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).cpu().to(device)):
        check(other, weight)
        assert_state(other, tensors_of(weight))
    for name in ("g_idx", "qweight"):
        setattr(layer, name, getattr(weight, name).clone())
        check(layer, weight)
    hand_to_fsdp(layer)
    check(layer, weight)
    assert torch.equal(layer.qweight, weight.qweight) and torch.equal(layer.g_idx, weight.g_idx)


def test_it_can_be_offloaded_afterwards(device):
    accelerate, weight = pytest.importorskip("accelerate"), act_order(device)
    model = accelerate.cpu_offload(nn.Sequential(sorted_layer(weight)), torch.device(device), offload_buffers=True)
    for _ in range(2):
        x = torch.randn(1, 128, device=device).half()
        assert_product(model(x), x, weight)


@pytest.mark.slow
def test_uneven_groups_experts_and_upstreams_layers_stay_as_they_are(device, patches):
    uneven = act_order(device)
    uneven.g_idx[uneven.g_idx.argmax()] = 0
    assert called(QuantizedLinear(packed(copy.deepcopy(uneven))), device).packed_weight().input_order is None

    layers = {name: QuantizedLinear(packed(act_order(device, 64, 64))) for name in ("gate", "up", "down")}
    experts = Experts([GatedExpert(layers, nn.SiLU())])
    prepare(experts)
    experts[0](torch.randn(1, 64, device=device).half())
    assert (
        all(type(layer.packed_weight().layout) is GptqLayout for layer in layers.values())
        and experts._binding.obstacle is None
    )

    theirs, weight = gptq_layer(128, 128, device=device, act_order=True)
    prepare(theirs)
    check(theirs, weight)
    assert theirs.qweight is weight.qweight


def test_layers_with_one_order_share_a_launch(device):
    weight = act_order(device, n=96)
    parts = [QuantizedLinear(packed(weight).slice(OUTPUTS, *span)[0]) for span in ((0, 64), (64, 96))]
    parts = [part._apply(lambda tensor: tensor.clone(memory_format=torch.contiguous_format)) for part in parts]
    weights, x = [called(part, device).packed_weight() for part in parts], torch.randn(2, 1, 128, device=device).half()
    assert_product(MergedLinear(weights)(x), x, weight)
    with pytest.raises(NotGroupable, match="different orders"):
        MergedLinear([weights[0], sorted_layer(act_order(device)).packed_weight()])
