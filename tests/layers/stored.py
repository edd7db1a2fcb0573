"""One layer in each way that a checkpoint may store it, with its exact weight."""

from typing import NamedTuple

import torch

from compat_patches.formats import FloatZerosLayout, GptqLayout, HqqLayout
from compat_patches.formats.storage import CompressedTensorsStorage, HqqStorage, Storage, WordOffsetStorage
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.passes.prepare import prepare
from tests import writers
from tests.kernels.calls import packed
from tests.oracle import random_weight

K, N, GROUP = 128, 64, 32


class Stored(NamedTuple):
    storage: Storage
    tensors: dict
    dense: torch.Tensor  # [K, N], float64

    def layer(self, device="cpu", dtype=torch.float16):
        """As a load leaves it."""
        copies = {
            name: t.to(device, copy=True, memory_format=torch.contiguous_format) for name, t in self.tensors.items()
        }
        layer = QuantizedLinear.of_stored(self.storage, copies).eval()
        layer.dense_dtype = dtype
        del copies
        prepare(layer)
        return layer


def _plain(format, **options):
    weight = random_weight(format, K, N, GROUP, **options)
    tensors = {"qweight": weight.qweight, "scales": weight.scales, "qzeros": weight.zeros, "g_idx": weight.g_idx}
    return Stored(Storage(packed(weight).layout), {k: t for k, t in tensors.items() if t is not None}, weight.dense)


def _word_offsets():
    _, tensors, dense = _plain("gptq", v2=True)
    storage = WordOffsetStorage(GptqLayout(4, K, N, GROUP, 0), (0x11111111,))
    return Stored(storage, {**tensors, "qzeros": tensors["qzeros"] - 0x11111111}, dense)


def _compressed_tensors(zeros, act_order=False):
    weight = random_weight("gptq", K, N, GROUP, v2=True, symmetric=zeros is None, act_order=act_order)
    tensors = {"packed": weight.qweight.T, "scale": weight.scales.T, "shape": torch.tensor([N, K])}
    if zeros is torch.int8:
        tensors["zero_point"] = ((weight.zeros[..., None] >> torch.arange(0, 32, 4) & 15) - 8).flatten(1).T.to(zeros)
    elif zeros:
        tensors["zero_point"] = weight.zeros.T
    tensors |= {"g_idx": weight.g_idx} if act_order else {}
    storage = CompressedTensorsStorage(GptqLayout(4, K, N, GROUP, 0), zeros, act_order)
    return Stored(storage, {f"weight_{name}": t.contiguous() for name, t in tensors.items()}, weight.dense)


def _hqq(bits, axis):
    tensors, exact = writers.hqq(bits, GROUP, axis).pack("", torch.randn(N, K) * 0.05)
    layout = (FloatZerosLayout if axis else HqqLayout)(bits, K, N, GROUP)
    return Stored(HqqStorage(layout, bits), {name: t.contiguous() for name, t in tensors.items()}, exact.T)


KINDS = {
    "act-order": lambda: _plain("gptq", act_order=True),
    "awq": lambda: _plain("awq"),
    "word-offsets": _word_offsets,
    "compressed-tensors": lambda: _compressed_tensors(None),
    "compressed-tensors-act-order": lambda: _compressed_tensors(torch.int32, act_order=True),
    "compressed-tensors-int8-zeros": lambda: _compressed_tensors(torch.int8),
    "hqq": lambda: _hqq(4, 1),
    "hqq-3-bits-axis-0": lambda: _hqq(3, 0),
}


def assert_holds(tensors, expected):
    assert tensors.keys() == expected.keys()
    for name, tensor in expected.items():
        assert tensors[name].dtype == tensor.dtype and torch.equal(tensors[name].cpu(), tensor), name
