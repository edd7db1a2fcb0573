"""An act-order layer whose rows were sorted: its input is gathered, and the ordinary kernels do the rest."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ....formats import PackedWeight
from ....formats.sorted_gptq import without_order
from ...interface import CachedLaunch, LinearKernel, WeightSpec
from ..ops.gather import gather_for
from ..runtime.launcher import device_for
from .product import Product, Weights


class SortedKernel(LinearKernel):
    """`kernel` is the one for the same layout without act-order."""

    def __init__(self, spec: WeightSpec, dtype: torch.dtype, kernel: LinearKernel) -> None:
        plain = spec._replace(layout=spec.layout.original())
        product = Product((plain,), dtype, Weights.ONE, device_for(spec.device).gpu)
        plain_rows = product.most_plain_rows if product.pipelined_tiles() else math.inf
        self._gather, self._kernel = gather_for(spec.layout.in_features, dtype, spec.device, plain_rows), kernel

    def matmul(self, x: Tensor, weight: PackedWeight, keep_scratch: bool = True) -> Tensor:
        weight.check_input(x)
        return self._kernel.matmul(self._gather(x, _order(weight)), without_order(weight), keep_scratch)

    def dequantize(self, weight: PackedWeight) -> Tensor:
        dense = self._kernel.dequantize(without_order(weight))
        return torch.empty_like(dense).index_copy_(0, _order(weight).long(), dense)

    def cached_launch(self, like: Tensor, weight: PackedWeight) -> CachedLaunch | None:
        multiply = self._kernel.cached_launch(like, without_order(weight))
        gather = multiply and self._gather.cached_launch(like, _order(weight))
        if multiply is None or gather is None:
            return None
        return lambda x: None if (gathered := gather(x)) is None else multiply(gathered)


def _order(weight: PackedWeight) -> Tensor:
    assert weight.input_order is not None
    return weight.input_order
