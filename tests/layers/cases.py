"""Each way to store a layer, in each place where its kernel holds the weight in another form."""

import pytest
import torch

from tests.oracle import TOLERANCE, relative_error

from .stored import KINDS, K

PLACES = {"triton": torch.float16, "cpu-float32": torch.float32, "cpu-bfloat16": torch.bfloat16}
ON_TRITON = ("act-order", "compressed-tensors", "compressed-tensors-act-order", "hqq")  # the interpreter is slow
CASES = [(kind, place) for kind in KINDS for place in PLACES if place != "triton" or kind in ON_TRITON]


class Case:
    def __init__(self, kind, device, dtype):
        self.make, self.device, self.dtype = KINDS[kind], device, dtype
        self.stored, self.x = self.make(), torch.randn(1, 1, K, device=device).to(dtype)

    def layer(self, is_called=True, stored=None):
        layer = (stored or self.stored).layer(self.device, self.dtype)
        if is_called:
            self.check(layer, stored)
        return layer

    def check(self, run, stored=None):
        want = self.x.cpu().double() @ (stored or self.stored).dense
        assert relative_error(run(self.x).cpu(), want) < TOLERANCE[self.dtype]

    def on_device(self, stored):
        return {name: tensor.to(self.device, copy=True) for name, tensor in stored.tensors.items()}


few_cases = pytest.mark.parametrize(
    "case",
    [("compressed-tensors-act-order", "triton"), ("awq", "cpu-float32"), ("hqq", "cpu-bfloat16")],
    indirect=True,
    ids="-".join,
)


def form_of(layer):
    return layer.packed_weight().layout
