"""Small random weights for which a variant of a matmul kernel is the same binary as for the user's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ....formats import INPUTS, Layout, PackedWeight
from ....formats.layout import FLOATS
from ...interface import WeightSpec
from ..formats import tiling_of
from ..runtime.trial import Trial
from .product import AnyTile, Product, Weights
from .schedules import PipelinedTile

_WIDTHS = {Weights.ONE: (1,), Weights.TABLE: (1, 2, 1), Weights.EXPERTS: (1, 1), Weights.SOME_EXPERTS: (1, 1)}


class SampleWeight(NamedTuple):
    packed: PackedWeight  # on the GPU
    dense: Tensor  # the reference: float64, by the format's own plain torch on the CPU
    bias: Tensor

    def times(self, x: Tensor) -> Tensor:
        return x.double() @ self.dense + self.bias


def sample_product(trial: Trial) -> Product:
    """It has several tiles of columns, and steps enough to go round the deepest pipeline, if the constants allow."""
    product, tile = trial.variant.subject
    spec, layout = product.parts[0], product.tiling.layout
    spec = spec._replace(has_bias=spec.dtypes[-1] in FLOATS, device=trial.device)  # else that is only a stand-in

    def of(layout: Layout) -> Product:
        parts = [replace(layout, out_features=times * layout.out_features) for times in _WIDTHS[product.weights]]
        return Product(tuple(spec._replace(layout=part) for part in parts), product.dtype, product.weights, product.gpu)

    for axis in range(2):
        alike = (
            each
            for each in _smaller(layout, axis, tile, spec, trial)
            if of(each).variant(tile).key == trial.variant.key
        )
        layout = next(alike, layout)
    return of(layout)


def _smaller(layout: Layout, axis: int, tile: AnyTile, spec: WeightSpec, trial: Trial) -> Iterator[Layout]:
    if axis == INPUTS:
        steps = 4 if getattr(tile, "loop", "") == "preloaded" else 1
        step = math.gcd(layout.in_features, 128)
        least = max(steps * tile.block_k + 1, 0 if trial.gpu.interpreted else 1025)
    elif isinstance(tile, PipelinedTile):
        step, least = 32, 257
    else:
        step, least = math.gcd(layout.out_features, 128), tile.block_n + 1
    for size in range(least + -least % step, least + 256 * step, step):
        group_sizes = [layout.group_size]
        if axis == layout.grouped_axis and spec.act_order:
            group_sizes = [min(layout.group_size, 64)]
        elif axis == layout.grouped_axis and layout.groups == 1:  # which most formats' constants tell apart
            group_sizes = [size, layout.group_size]
        for group_size in group_sizes:
            other = replace(layout, group_size=group_size, **{("in_features", "out_features")[axis]: size})
            tiling, multiples = tiling_of(other, spec.act_order), other.size_multiples()
            if not size % multiples[axis] and not tiling.obstacle() and tiling.padded_layout() == other:
                yield other


def sample_weight(trial: Trial, spec: WeightSpec) -> SampleWeight:
    layout, tiling = spec.layout, tiling_of(spec.layout, spec.act_order)
    tensors = {
        name: tensor
        for (name, declared), dtype in zip(layout.tensor_specs().items(), spec.dtypes)
        if (tensor := tiling.sample(name, declared.shape, dtype, trial)) is not None
    }
    dense = layout.dequantize(tensors, torch.float64)
    size = float(dense.norm()) / math.sqrt(layout.out_features)  # of a product, which a bias must not drown
    bias = trial.normal(layout.out_features, dtype=spec.dtypes[-1], scale=size / 2) if spec.has_bias else None
    on_gpu = {name: trial.put(tensor) for name, tensor in tensors.items()}
    if bias is None:
        return SampleWeight(PackedWeight(layout, on_gpu), dense, dense.new_zeros(()))
    return SampleWeight(PackedWeight(layout, on_gpu, trial.put(bias)), dense, bias.double())
