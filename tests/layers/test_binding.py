"""What a layer has prepared belongs to it: nothing else disturbs it, and it follows the layer."""

import copy
import pickle
import weakref

import pytest
import torch

import compat_patches
from compat_patches.engine.messages import latest_note
from compat_patches.kernels.reference import ReferenceKernel
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.passes.prepare import prepare
from tests.kernels.calls import packed
from tests.oracle import assert_product, random_weight
from tests.patches.layers import awq_layer, gptq_layer


def our_layer(k, n, **options):
    weight = random_weight("gptq", k, n, 64, **options)
    return QuantizedLinear(packed(weight)), weight


@pytest.fixture(params=[our_layer, awq_layer, gptq_layer])
def called(request, patches, device):
    layer, weight = request.param(128, 128, device=device)
    x = torch.randn(1, 128, device=device).half()
    assert_product(layer(x), x, weight)
    return layer, x, weight._replace(qweight=None, scales=None, zeros=None, g_idx=None)


def test_other_models_and_the_patches_leave_it_alone(called, device):
    layer, x, _ = called
    binding, (other, _) = layer._binding, our_layer(128, 128, device=device)
    other.load_state_dict(other.state_dict())
    compat_patches.apply()
    layer(x)
    assert layer._binding is binding


def test_it_says_why_triton_does_not_run_and_undo_ends_the_preference(patches, device):
    (layer, weight), x = our_layer(128, 128, device=device), torch.randn(1, 128, device=device).half()
    patches(COMPAT_PATCHES_KERNELS="torch")
    assert_product(layer(x), x, weight)
    assert "COMPAT_PATCHES_KERNELS" in latest_note("kernels")
    assert type(layer._binding.kernel(x.dtype)) is ReferenceKernel
    compat_patches.undo()
    assert_product(layer(x), x, weight)
    assert type(layer._binding.kernel(x.dtype)) is not ReferenceKernel


def test_a_bias_that_is_added_later_counts(called):
    layer, x, weight = called
    layer.bias = torch.randn(128).to(x)
    assert_product(layer(x), x, weight, layer.bias)


def test_it_is_not_copied_and_a_pickle_does_not_name_it(called):
    layer, _, _ = called
    assert copy.deepcopy(layer)._binding is None and b"layers.binding" not in pickle.dumps(layer)


@pytest.mark.parametrize("build", [our_layer, awq_layer, gptq_layer])
def test_a_weight_is_freed_at_once(build, patches, device):
    layer = build(128, 128, device=device)[0]
    layer(torch.randn(1, 128, device=device).half())
    words, scales = weakref.ref(layer.qweight), weakref.ref(layer.scales)
    layer.qweight = layer.qweight.clone()
    assert words() is None
    layer(torch.randn(1, 128, device=device).half())
    del layer
    assert scales() is None


def test_preparing_names_the_layer_that_is_wrong():
    layer, _ = our_layer(128, 128)
    layer.scales = layer.scales[:1]
    with pytest.raises(ValueError, match=r"in 0\.1, scales has shape"):
        prepare(torch.nn.Sequential(torch.nn.Sequential(torch.nn.ReLU(), layer)))
