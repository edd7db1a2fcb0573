"""The quick check of a block of experts misses nothing that the slow one sees, also while the old state lives on."""

import sys

import pytest
import torch
from torch import nn

from compat_patches.layers import experts_watch, native_fields
from compat_patches.layers.experts_watch import ExpertsWatch
from compat_patches.layers.linear import QuantizedLinear
from tests.kernels.test_grouped import block

from .cases import Case


class Subclass(QuantizedLinear):
    pass


def shifted(tensor):
    """Within the same storage."""
    tensor.set_(tensor.untyped_storage(), 1, (1,))


CHANGES = {
    "a buffer": lambda expert: setattr(expert.w2, "scales", expert.w2.scales * 2),
    "a buffer's data": lambda expert: setattr(expert.w2.scales, "data", expert.w2.scales * 2),
    "a buffer's offset": lambda expert: shifted(expert.w1.qweight),
    "a storage's size": lambda expert: expert.w3.qweight.untyped_storage().resize_(0),
    "g_idx's values": lambda expert: expert.w2.g_idx.data.copy_(expert.w2.g_idx.flip(0)),
    "a bias": lambda expert: setattr(expert.w2, "bias", expert.w2.scales[0].clone()),
    "a layer": lambda expert: expert._modules.update(w1=expert.w3),
    "a class": lambda expert: setattr(expert.w1, "__class__", Subclass),
    "a forward": lambda expert: vars(expert.w1).update(forward=abs),
    "a hook": lambda expert: expert.w1.register_forward_hook(print),
    "a hook without a handle": lambda expert: expert.w1._forward_pre_hooks.update({0: print}),
    "a backward hook": lambda expert: expert.register_full_backward_hook(print),
    "the activation": lambda expert: setattr(expert, "act_fn", nn.ReLU()),
}


@pytest.fixture
def experts(as_on_a_gpu, device):
    return block("gptq", device, count=3)


@pytest.fixture
def slow_checks(monkeypatch):
    made, classes = [], experts_watch._classes
    monkeypatch.setattr(experts_watch, "_classes", lambda children: made.append(1) or classes(children))
    return made


@pytest.mark.parametrize("has_outline", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change, has_outline, experts):
    _kept_alive = list(experts.modules()), list(experts.buffers()), experts.state_dict()
    watch = ExpertsWatch(experts, has_outline)
    assert watch.is_current(experts)
    CHANGES[change](experts[1])
    assert not watch.is_current(experts) and not watch.is_current(experts)


@pytest.mark.parametrize("change", [lambda codes: codes.lend(), lambda codes: setattr(codes, "data", codes.clone())])
def test_a_change_of_form_is_noticed(change, experts, device):
    layer = experts[0].w1 = Case("compressed-tensors-act-order", device, torch.float16).layer()
    _kept_alive, watch = layer.weight_packed.held, ExpertsWatch(experts, has_outline=True)
    change(layer.weight_packed)
    assert not watch.is_current(experts)


@pytest.mark.skipif(sys.version_info >= (3, 14) or torch.__version__ < "2.3", reason="it has no quick check")
def test_a_harmless_change_costs_only_a_few_slow_checks(experts, slow_checks):
    assert native_fields.can_read()
    watch = ExpertsWatch(experts, has_outline=True)
    for change, most in (
        (experts.train, 0),
        (lambda: experts[0].w1.qweight.bitwise_not_(), 0),
        (lambda: nn.Identity().register_forward_hook(print), 1),
        (lambda: setattr(experts[0].w1, "scales", experts[0].w1.scales.detach()), 17),
    ):
        _kept_alive = list(experts.buffers())
        slow_checks.clear()
        change()
        assert all(watch.is_current(experts) for _ in range(40)) and len(slow_checks) <= most
    experts[0].w1.scales.data = experts[0].w1.scales * 2
    assert not watch.is_current(experts)
