"""The compiled matmul kernels for one kind of weight, and their launches. Dense layers and experts both use this."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ....formats import Layout
from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ...interface import WeightSpec
from ..runtime.compiled import CompiledKernel
from ..runtime.launcher import device_for
from . import constexprs, pipelined
from .heuristics import ExpertBlocks, choose_launch, choose_splits
from .jit.act_order_gemv import act_order_gemv_kernel
from .jit.grouped import grouped_kernel
from .jit.matmul import matmul_kernel
from .tiles import Tile, tiling_of


class Weights(enum.Enum):
    """How a kernel finds its weights."""

    ONE = enum.auto()  # by its arguments
    TABLE = enum.auto()  # up to three side by side, through a `WeightTable`
    EXPERTS = enum.auto()  # the same, with one such set for each expert
    SOME_EXPERTS = enum.auto()  # the same, but the table has gaps


class Launch(NamedTuple):
    kernel: CompiledKernel
    grid: tuple[int, int, int]
    numbers: tuple[int, ...]
    scratch_floats: int


class Plan:
    """Holds no tensors. `parts` are the weights that one launch multiplies by, which differ in width at most."""

    def __init__(
        self, parts: tuple[WeightSpec, ...], dtype: torch.dtype, weights: Weights, may_pipeline: bool = True
    ) -> None:
        spec, widths = parts[0], [part.layout.out_features for part in parts]
        self.device, self.width = device_for(spec.device), sum(widths)
        self._spec, self._weights = spec, weights
        self._tilings = [tiling_of(part.layout) for part in parts]
        self._whole = replace(spec.layout, out_features=self.width)
        self.for_rows = functools.lru_cache(maxsize=256)(self._for_rows)

        layout, gpu = spec.layout, self.device.gpu
        tiling = tiling_of(replace(layout, out_features=math.gcd(*widths)))  # whose alignment holds for every part
        self.tiles = tiling.usable_tiles(spec.act_order, gpu, dtype)
        if spec.act_order and weights is not Weights.ONE:  # its kernel for one row reads no table
            self.tiles = tuple(tile for tile in self.tiles if not tile.is_gemv)
        piped = pipelined.tiles_for(spec, dtype, gpu) if may_pipeline and weights is Weights.ONE else ()
        if piped:
            self.tiles = tuple(tile for tile in self.tiles if tile.block_m < piped[0].block_m)
        pointers = (dtype, dtype, torch.float32, *spec.dtypes)
        if weights is Weights.ONE:
            self._sizes: tuple[int, ...] = (self.width, layout.in_features, layout.groups, tiling.period)
        else:
            self._sizes = (*[*widths, 0, 0][:3], layout.in_features, layout.groups)

        def kernel_for(tile: Tile) -> CompiledKernel:
            if tile.is_gemv and spec.act_order:
                return CompiledKernel(act_order_gemv_kernel, pointers, constexprs.for_act_order_gemv(tiling, tile))
            constants = constexprs.for_matmul(tiling, spec.act_order, tile, gpu)
            if weights is Weights.ONE:
                return CompiledKernel(matmul_kernel, pointers, constants)
            constants |= {"MOE": weights is not Weights.TABLE, "HAS_GAPS": weights is Weights.SOME_EXPERTS}
            return CompiledKernel(grouped_kernel, (*pointers, torch.int64, torch.int32), constants)

        self._tiled = {tile: kernel_for(tile) for tile in self.tiles}
        self._pipelined = {tile: _pipelined_kernel(layout, tile, pointers, gpu) for tile in piped}
        self.kernels = [*self._tiled.values(), *self._pipelined.values()]

    def _for_rows(self, rows: int) -> Launch | None:
        """None where expanding the weight and calling cuBLAS is faster."""
        if self._pipelined and rows > self.tiles[-1].block_m:
            schedule = pipelined.choose_schedule(self._whole, self._pipelined, rows, self.device.gpu)
            return schedule and self._pipelined_launch(schedule, rows)
        chosen = choose_launch(self._whole, self.tiles, rows, self.device.gpu) if self.tiles and rows else None
        if chosen is None:
            return None
        tile, splits = chosen
        routing = () if self._weights is Weights.ONE else (1, 1, 0)  # one expert, one slot for each row, not sorted
        return self._launch(tile, ceil_div(rows, tile.block_m), rows, splits, routing)

    def for_experts(self, blocks: ExpertBlocks, experts: int, slots: int, slots_per_row: int) -> Launch:
        tile = next(tile for tile in self.tiles if tile.block_m >= blocks.block_m)
        programs = blocks.busy * self._column_tiles(tile)
        splits = choose_splits(self._whole, tile, programs, blocks.rows_each, self.device.gpu)
        return self._launch(tile, blocks.launched, slots, splits, (experts, slots_per_row, int(blocks.is_sorted)))

    def run(
        self, launch: Launch, x: Tensor, out: Tensor, weights: tuple[Tensor, ...], keep_scratch: bool = True
    ) -> None:
        """`weights` are the kernel's tensors after the scratch memory. All must be readable in place."""
        scratch = self.device.scratch(x, launch.scratch_floats, keep_scratch)
        self.device.launch(launch.kernel, launch.grid, (x, out, scratch, *weights), launch.numbers)

    def _column_tiles(self, tile: Tile) -> int:
        return sum(tiling.column_tiles(tile) for tiling in self._tilings)

    def _launch(self, tile: Tile, blocks: int, rows: int, splits: int, routing: tuple[int, ...]) -> Launch:
        columns = self._column_tiles(tile)
        # The counters, then the partial sums, as `store_sums` lays them out.
        floats = ceil_div(blocks * columns, 16) * 32 + splits * rows * columns * tile.block_n if splits > 1 else 0
        numbers = (rows, splits, int(self._spec.has_bias), *self._sizes, *routing)
        return Launch(self._tiled[tile], (blocks, columns, splits), numbers, floats)

    def _pipelined_launch(self, schedule: pipelined.Schedule, rows: int) -> Launch:
        sizes = (rows, int(self._spec.has_bias), self.width, self._whole.in_features)
        numbers = (*sizes, schedule.whole, schedule.sharers, schedule.team)
        return Launch(self._pipelined[schedule.tile], (schedule.programs, 1, 1), numbers, schedule.scratch_floats)


def _pipelined_kernel(
    layout: Layout, tile: pipelined.PipelinedTile, pointers: tuple[torch.dtype, ...], gpu: GpuInfo
) -> CompiledKernel:
    """These are imported late, since older releases of Triton have no Gluon."""
    constants = pipelined.constexprs(layout, tile, gpu)
    if gpu.capability[0] == 9:
        from .tensor_maps import HopperKernel

        return HopperKernel(tiling_of(layout), pointers, constants)
    from .jit.pipelined.ampere_kernel import ampere_kernel

    return CompiledKernel(ampere_kernel, pointers, constants)


plan_for = functools.cache(Plan)
