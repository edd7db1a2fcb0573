"""The reference back end: plain torch unpacks the weight, and multiplies. It runs on any device."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..formats import PackedWeight
from .blockwise import multiply_in_blocks
from .interface import LinearKernel, WeightSpec


def obstacle(spec: WeightSpec, dtype: torch.dtype, preference: str) -> None:
    return None


def linear_kernel(spec: WeightSpec, dtype: torch.dtype) -> LinearKernel:
    return ReferenceKernel(dtype)


class ReferenceKernel(LinearKernel):
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def matmul(self, x: Tensor, weight: PackedWeight, keep_scratch: bool = True) -> Tensor:
        if x.is_cpu:  # on a GPU, the many small launches would cost more than they save
            return multiply_in_blocks(x, weight)
        return expand_and_multiply(x, weight, lambda: weight.dequantize(x.dtype))

    def dequantize(self, weight: PackedWeight) -> Tensor:
        return weight.dequantize(self._dtype)


def expand_and_multiply(x: Tensor, weight: PackedWeight, expand: Callable[[], Tensor]) -> Tensor:
    """x @ expand() + bias, computed in the dense weight's dtype."""
    weight.check_input(x)
    inputs, outputs = weight.layout.shape
    if not x.numel():
        return x.new_empty((*x.shape[:-1], outputs))
    dense = expand()
    rows, out = x.detach().reshape(-1, inputs).to(dense.dtype), dense.new_empty((*x.shape[:-1], outputs))
    if weight.bias is None:  # `out=` keeps autocast from changing the dtype
        torch.mm(rows, dense, out=out.view(-1, outputs))
    else:
        torch.addmm(weight.bias.detach().to(dense.dtype), rows, dense, out=out.view(-1, outputs))
    return out.to(x.dtype)
