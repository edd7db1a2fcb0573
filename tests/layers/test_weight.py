"""The `.weight` of a packed layer reads as the dense one, costs nothing until then, and refuses every write."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from compat_patches.formats.storage import Storage
from compat_patches.layers import linear
from compat_patches.layers.linear import QuantizedLinear, pack_in_place
from tests.kernels.calls import packed
from tests.loading.checkpoints import make
from tests.oracle import random_weight, relative_error


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(64, 128))


@pytest.fixture(params=["linear", "router"])
def layer_and_dense(request):
    weight = random_weight("gptq", 128, 64, 32, device="cpu")
    if request.param == "linear":
        return QuantizedLinear(packed(weight)), weight.dense.T.float()
    storage = Storage(packed(weight).layout)
    pack_in_place(router := Router(), storage, storage.write(packed(weight).tensors))
    return router, weight.dense.T.float()


READS = {
    "product": lambda w: F.linear(torch.ones(2, 128), w),
    "view": lambda w: w.data.view(-1)[5:].unsqueeze(0).T + 0,
    "chunk": lambda w: torch.cat(w.chunk(2)[::-1]),
    "numpy": lambda w: torch.tensor(w.detach().cpu().numpy()),
    "list": lambda w: torch.tensor(w.tolist()),
    "clone": lambda w: w.clone().mul_(2),
    "source of a copy": lambda w: torch.empty(64, 128).copy_(w),
    "deepcopy": lambda w: copy.deepcopy(w).mul_(2),
    "pickle": lambda w: pickle.loads(pickle.dumps(w)).mul_(2),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading(layer_and_dense, read, mode):
    layer, dense = layer_and_dense
    with mode():
        got = read(layer.weight)
    assert type(got) is torch.Tensor and relative_error(got, read(dense.contiguous())) < 1e-6


def test_a_gradient_passes_through_it(layer_and_dense):
    (layer, dense), x = layer_and_dense, torch.randn(1, 128, requires_grad=True)
    F.linear(x, layer.weight).sum().backward()
    assert relative_error(x.grad, dense.sum(0, keepdim=True)) < 1e-6


def test_its_description_is_free_and_follows_the_layer(layer_and_dense, monkeypatch):
    layer, _ = layer_and_dense
    monkeypatch.setattr(linear, "dense_weight", lambda *_: pytest.fail("the weight was expanded"))
    weight = layer.weight.data
    assert (weight.shape, weight.size(1), weight.numel(), weight.dtype) == ((64, 128), 128, 8192, torch.float32)
    assert isinstance(weight, torch.Tensor) and weight.is_floating_point() and not weight.requires_grad
    weight = layer.to("meta", torch.bfloat16).weight
    assert (weight.dtype, weight.device.type) == (torch.bfloat16, "meta")
    assert "weight" not in layer.state_dict()


WRITES = {
    "attribute": lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(64, 128))),
    "data": lambda layer: setattr(layer.weight, "data", torch.zeros(64, 128)),
    "in place": lambda layer: layer.weight.data.add_(1),
    "item": lambda layer: layer.weight.__setitem__(0, 1),
    "view": lambda layer: layer.weight.T[3].zero_(),
    "out": lambda layer: torch.add(torch.ones(64, 128), 1, out=layer.weight),
    "init": lambda layer: nn.init.normal_(layer.weight),
    "training": lambda layer: layer.weight.requires_grad_(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writing(layer_and_dense, write, mode):
    layer, dense = layer_and_dense
    with mode(), pytest.raises(RuntimeError, match=r"read-only.*model\.dequantize\(\)"):
        write(layer)
    assert relative_error(layer.weight, dense) < 1e-6


def test_what_changes_nothing_is_allowed(layer_and_dense):
    layer, dense = layer_and_dense
    layer.weight, layer.weight.requires_grad = layer.weight, False
    assert relative_error(layer.weight.requires_grad_(False), dense) < 1e-6


def test_torch_compile_reads_it_without_a_break(layer_and_dense):
    (layer, dense), x = layer_and_dense, torch.randn(2, 128).half()
    product = torch.compile(lambda x: x.to(layer.weight.dtype) @ layer.weight.T, fullgraph=True, backend="aot_eager")
    assert relative_error(product(x), x.float() @ dense.T) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_has_the_dtype_of_the_loaded_model(dtype, patches, tmp_path):
    layer = make(tmp_path, "gptq", "llama").load(torch_dtype=dtype).model.layers[0].mlp.down_proj
    if not isinstance(layer, QuantizedLinear):
        pytest.skip("transformers' own loader read the checkpoint")
    assert (layer.weight.dtype, layer.scales.dtype) == (dtype, torch.float16)
