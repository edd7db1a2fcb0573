"""Registers the matmul kernels.

A variant is checked in each way in which it can be launched: with K split or not, under each kind of stream-K schedule,
and with the experts' slots sorted or not.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ....formats import Layout
from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ...interface import WeightSpec
from ..formats import TILINGS
from ..formats.tiles import Tile
from ..runtime.compiled import CompiledKernel
from ..runtime.options import half_dtypes
from ..runtime.registry import register
from ..runtime.trial import Trial
from .operands import kernel_operands
from .product import AnyTile, Launch, Product, Weights
from .routing import busy_blocks, sorted_routing
from .samples import SampleWeight, sample_product, sample_weight
from .schedules import PipelinedTile, Schedule
from .weight_table import address_table

_EXPERTS, _TOP_K = 3, 2


def check_dequantize(trial: Trial) -> None:
    product = sample_product(trial)
    spec, launch = product.parts[0], product.dequantize_launch()
    weight = sample_weight(trial, spec)
    want = weight.dense if product.tiling.is_k_major else weight.dense.T
    out = trial.output(*want.shape, dtype=product.dtype)
    trial.launch(launch.grid, (out, *kernel_operands(weight.packed, spec.act_order)[:-1]), launch.numbers)
    trial.expect(out, want)


def check_product(trial: Trial) -> None:
    product, (_, tile) = sample_product(trial), trial.variant.subject
    (_check_experts if product.is_moe else _check_layers)(trial, product, tile)


def _check_layers(trial: Trial, product: Product, tile: AnyTile) -> None:
    weights = [sample_weight(trial, part) for part in product.parts]
    if product.weights is Weights.ONE:
        tensors = kernel_operands(weights[0].packed, product.tiling.act_order)
    else:
        tensors = address_table(product.parts, [weight.packed for weight in weights]).arguments(tile)
    rows = 2 if tile.block_m == 1 else tile.block_m + tile.block_m // 2 + 1  # the second block is not full
    x = trial.normal(rows, product.shape[0], dtype=product.dtype)
    want = torch.cat([weight.times(x) for weight in weights], -1)
    if isinstance(tile, Tile):
        launches = [product.tiled_launch(tile, rows, splits) for splits in _splits(product, tile)]
    else:
        launches = [product.pipelined_launch(each, rows) for each in _schedules(product, tile, rows)]
    for launch in launches:
        _expect(trial, launch, x, tensors, want)


def _check_experts(trial: Trial, product: Product, tile: AnyTile) -> None:
    weights = [[sample_weight(trial, part) for _ in range(_EXPERTS)] for part in product.parts]
    listed: list[SampleWeight | None] = list(itertools.chain(*weights))
    if product.weights is Weights.SOME_EXPERTS:
        listed[0] = None
    table = address_table(product.parts, [each and each.packed for each in listed])
    # The first expert gets a little more than one block, and the second none. Some slots choose no expert.
    tokens = tile.block_m + 2
    topk_ids = torch.stack([torch.zeros(tokens, dtype=torch.int64), torch.full((tokens,), 2)], 1).flatten()
    topk_ids[1], topk_ids[5 : tokens | 1 : 2] = _EXPERTS, -1
    x = trial.normal(tokens, product.shape[0], dtype=product.dtype)
    rows, width = x.repeat_interleave(_TOP_K, 0), product.parts[0].layout.out_features
    want = torch.full((len(rows), product.shape[1]), torch.nan, dtype=torch.float64)
    for (part, expert), weight in zip(itertools.product(range(len(weights)), range(_EXPERTS)), listed):
        if weight is not None:
            want[topk_ids == expert, part * width : (part + 1) * width] = weight.times(rows[topk_ids == expert])

    slots, routing = len(rows), sorted_routing(topk_ids, _EXPERTS, tile.block_m)
    if isinstance(tile, PipelinedTile):
        launch = product.pipelined_launch(Schedule(tile, 5, 0), slots, _EXPERTS, _TOP_K)
        _expect(trial, launch, x, (*table.views, routing, busy_blocks(routing, slots)), want)
        return
    tensors, blocks = (*table.views, topk_ids, routing), slots // tile.block_m + _EXPERTS
    for splits in _splits(product, tile):
        _expect(trial, product.routed_launch(tile, blocks, slots, splits, _EXPERTS, _TOP_K, True), x, tensors, want)
    _expect(trial, product.routed_launch(tile, 4, 4, 1, _EXPERTS, _TOP_K, False, False), x, tensors, want[:4])


def _schedules(product: Product, tile: PipelinedTile, rows: int) -> Iterator[Schedule]:
    """Whole tiles; two tiles over three programs; two tiles with a group of three each; one with a group of eight."""
    tiles, steps = product.count_tiles(tile, rows), product.shape[0] // tile.block_k
    yield Schedule(tile, 2, tiles)
    for programs, shared, group in ((3, 2, 0), (6, 2, 3), (8, 1, 8)):
        if programs <= shared * steps:  # the others would wait for ever for a program without a step
            yield Schedule(tile, programs, tiles - shared, programs, group)


def _splits(product: Product, tile: Tile) -> set[int]:
    return {1} if tile.loop == "diagonal" else {1, min(3, ceil_div(product.shape[0], tile.block_k))}


def _expect(trial: Trial, launch: Launch, x: torch.Tensor, weights: tuple[Any, ...], want: torch.Tensor) -> None:
    out, scratch = (
        trial.output(*want.shape, dtype=x.dtype),
        trial.output(launch.scratch_floats + 4, dtype=torch.float32),
    )
    trial.launch(launch.grid, (x, out, scratch, *weights), launch.numbers)
    trial.expect(out, want)


def _example_spec(layout: Layout, act_order: bool, dtype: torch.dtype) -> WeightSpec:
    tensors = {
        name: torch.empty(0, dtype=dtype if dtype in spec.dtypes else spec.dtypes[0], device="meta")
        for name, spec in layout.tensor_specs().items()
    }
    operands = [tensor.dtype for tensor in layout.operands(tensors, act_order)]
    return WeightSpec(layout, act_order, True, (*operands, dtype), torch.device("meta"))


def _example_tiles(gpu: GpuInfo) -> Iterator[tuple[Product, Sequence[AnyTile]]]:
    """Every tile of each format's examples, in the two dtypes by turns.

    Merged layers and experts have the same loops, so one format for each shows what they add.
    """
    dtypes = half_dtypes(gpu)
    for number, tiling in enumerate(dict.fromkeys(TILINGS.values())):
        for example, dtype in zip(tiling.examples(), itertools.cycle(dtypes[:: -1 if number % 2 else 1])):
            product = Product((_example_spec(*example, dtype),), dtype, Weights.ONE, gpu)
            yield product, (product.tiling.dequantize_tile, *product.tiles(), *_faster_tiles(product))
    first, second, *_ = (_example_spec(*tiling.examples()[0], dtypes[0]) for tiling in TILINGS.values())
    for spec, weights in ((first, Weights.TABLE), (first, Weights.SOME_EXPERTS), (second, Weights.EXPERTS)):
        product = Product((spec, spec), dtypes[0], weights, gpu)
        yield product, (*product.tiles()[: None if weights is Weights.EXPERTS else 1], *_faster_tiles(product))


def _faster_tiles(product: Product) -> list[AnyTile]:
    return [*product.preloaded_tiles()[-1:], *product.pipelined_tiles()]


def _examples_of(name: str, gpu: GpuInfo) -> Iterator[CompiledKernel]:
    variants = (product.variant(tile) for product, tiles in _example_tiles(gpu) for tile in tiles)
    return (variant for variant in variants if variant.name == name)


# By name, since the last two can be imported only with Gluon.
register("dequantize_kernel", functools.partial(_examples_of, "dequantize_kernel"))(check_dequantize)
for _name in ("matmul_kernel", "grouped_kernel", "ampere_kernel", "hopper_kernel"):
    register(_name, functools.partial(_examples_of, _name))(check_product)
