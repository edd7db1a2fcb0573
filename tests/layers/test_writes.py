"""A write into a packed layer's tensors reaches the layer, or raises."""

import copy
import ctypes
import gc
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from compat_patches.layers.linear import pack_in_place
from compat_patches.passes.prepare import prepare
from tests.oracle import TOLERANCE, relative_error

from .cases import Case, form_of
from .stored import KINDS, K, N, assert_holds


def in_halves(target, source):
    for part, values in zip(target.view(-1).chunk(2), source.view(-1).chunk(2)):
        part[:] = values


def by_numpy(target, source):
    if target.is_cpu:
        target.numpy()[...] = source.numpy()
    else:
        torch.from_dlpack(target).copy_(source)


def by_address(target, source):
    if target.is_cpu:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        target.untyped_storage().copy_(source.untyped_storage())


WRITES = {
    "copy_": torch.Tensor.copy_,
    ".data": lambda target, source: target.data.copy_(source),
    "new .data": lambda target, source: setattr(target, "data", source),
    "views": in_halves,
    "bytes": lambda target, source: target.reshape(-1).view(torch.uint8).copy_(source.view(-1).view(torch.uint8)),
    "out=": lambda target, source: torch.add(source, 0, out=target),
    "foreach": lambda target, source: torch._foreach_add_([target.zero_()], [source]),
    "inference mode": torch.inference_mode()(lambda target, source: target.reshape(-1).copy_(source.flatten())),
    "numpy": by_numpy,
    "address": by_address,
}


def test_every_kind_of_write_reaches_the_layer(case):
    layer = case.layer(is_called=False)
    early, form = layer.state_dict(), None
    for name, write in {"before the first call": None, **WRITES}.items():
        case.check(layer, case.stored)
        case.stored, form = case.make(), form or form_of(layer)
        for key, source in case.on_device(case.stored).items():
            write(layer.get_buffer(key), source) if write else early[key].copy_(source)
        del source
        assert_holds(layer.state_dict(), case.stored.tensors)
        case.check(layer)
        assert name == "address" or form_of(layer) == form, name


def test_every_way_to_load_reaches_the_layer(case, tmp_path):
    def by_dcp(tensors):
        dcp.save(tensors, checkpoint_id=tmp_path)
        dcp.load(layer.state_dict(), checkpoint_id=tmp_path)

    def from_a_layer(tensors, **options):
        layer.load_state_dict(case.layer(stored=case.stored).state_dict(), **options)

    layer = case.layer()
    form = form_of(layer)
    for load in (
        by_dcp,
        layer.load_state_dict,
        torch.inference_mode()(layer.load_state_dict),
        lambda tensors: layer.load_state_dict(tensors, assign=True),
        from_a_layer,
        lambda tensors: from_a_layer(tensors, assign=True),
        lambda tensors: [setattr(layer, *pair) for pair in tensors.items()],
    ):
        case.stored = case.make()
        load(case.on_device(case.stored))
        case.check(layer)
        assert_holds(layer.state_dict(), case.stored.tensors)
        assert form_of(layer) == form
    assert layer.load_state_dict({}, strict=False).missing_keys == list(layer.state_dict())


def test_tensors_that_the_caller_keeps_stay_the_layers(case):
    layer, given = case.layer(), case.on_device(case.stored)
    layer.load_state_dict(given, assign=True)
    views = {name: tensor.view(-1) for name, tensor in given.items()}
    for kept in (given, views):
        case.check(layer)
        case.stored = case.make()
        for name, tensor in case.stored.tensors.items():
            kept[name].copy_(tensor.view(kept[name].shape))
        case.check(layer)
        kept.clear()
    gc.collect()  # Triton's interpreter leaves cycles
    layer(case.x.repeat(1, 2, 1))
    assert form_of(layer) == form_of(case.layer())


def test_what_cannot_be_written_raises(device):
    layer = (stored := KINDS["compressed-tensors-int8-zeros"]()).layer(device)
    with pytest.raises(ValueError, match="Nothing was written"):
        layer.weight_zero_point.fill_(100)
    for change in (lambda t: t.t_(), lambda t: t.resize_(1), lambda t: t.set_(t.clone())):
        with pytest.raises(RuntimeError, match="in place"):
            change(layer.weight_packed)
    with pytest.raises(ValueError, match=r"weight_shape is \[1, 2\]"):
        layer.load_state_dict({"weight_shape": torch.tensor([1, 2])}, strict=False)
    assert_holds(layer.state_dict(), stored.tensors)
    layer.weight_scale = layer.weight_scale[:1].clone()
    with pytest.raises(ValueError, match="weight_scale has shape"):
        layer(torch.randn(1, K, device=device).half())


def test_layers_share_no_tensor_that_a_caller_can_write(device):
    first, second = (Case("compressed-tensors", device, torch.float16) for _ in range(2))
    spoilt, other = first.layer(), second.layer()
    for tensor in spoilt.buffers():
        tensor.zero_()
    second.check(other)


def test_a_router(device):
    stored, other, router = KINDS["hqq"](), KINDS["hqq"](), nn.Embedding(N, K)
    pack_in_place(router, stored.storage, {name: t.to(device, copy=True) for name, t in stored.tensors.items()})
    prepare(router)
    assert_holds(dict(router.named_buffers()), stored.tensors)
    for name, tensor in router.state_dict().items():
        tensor.copy_(other.tensors[name])
    for each in (router, copy.deepcopy(router), pickle.loads(pickle.dumps(router))):
        assert relative_error(each.weight.T.cpu(), other.dense) < TOLERANCE[torch.float16]
