"""Which layers Hopper's kernel for many rows takes (jit/pipelined), and how its tiles are divided among the programs.

The choice goes by estimated microseconds, whose constants were fitted to timings on an H100.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ...formats import Layout
from ...formats.bit_fields import ceil_div
from ..device import GpuInfo
from ..interface import WeightSpec
from .tiles import DEQUANTIZE_TILE, tiling_of

FEWEST_ROWS = 17
_MOST_ROWS = 4096  # beyond, expanding the weight costs too little to matter
_COLUMNS = 128  # of a tile
_STEP = 128  # inputs
_RING_BYTES = 222 << 10  # of the 227 KB of shared memory. A finished tile passes through the rest
_HALVES = (torch.float16, torch.bfloat16)

_STARTING = 2.0
_WAITING = 1.25  # for the partial sums of other programs
_MOVING_A_ROW = 0.0057  # of a tile's sums, to or from memory
_THROTTLING = 1.2e-3  # for each step of each row of a tile: the busier the card, the lower its clock
_EXPANDING = 0.87e-6  # for each weight
_DENSE_PRODUCT = 0.343e-6  # cuBLAS on one multiprocessor, for each weight and row


class PipelinedTile(NamedTuple):
    block_m: int
    step_time: float


TILES = (PipelinedTile(32, 0.42), PipelinedTile(64, 0.495), PipelinedTile(128, 0.71), PipelinedTile(256, 1.2))


class Schedule(NamedTuple):
    """jit/pipelined/schedule.py explains `whole` and `sharers`."""

    tile: PipelinedTile
    programs: int
    whole: int
    sharers: int

    @property
    def scratch_floats(self) -> int:
        """The flags, then a tile of partial sums for each program that may pass some on."""
        sums = (self.sharers - 1) * self.tile.block_m * _COLUMNS
        return sums and ceil_div(self.programs, 8) * 32 + sums


def tiles_for(spec: WeightSpec, dtype: torch.dtype, gpu: GpuInfo) -> tuple[PipelinedTile, ...]:
    """None of them for a weight or a GPU that the kernel does not take."""
    _, scales, zeros = spec.dtypes[:3]
    has_halves = dtype in _HALVES and scales in _HALVES and zeros in (scales, torch.int32)
    if not (gpu.has_pipelined_kernel and has_halves and tiling_of(spec.layout).can_be_pipelined(spec.act_order)):
        return ()
    return tuple(tile for tile in TILES if _stages(spec.layout, tile) >= 3)


def constexprs(layout: Layout, tile: PipelinedTile) -> dict[str, Any]:
    unpacking = tiling_of(layout).constexprs(False, DEQUANTIZE_TILE._replace(block_k=_STEP))
    used = {name: unpacking[name] for name in ("FORMAT", "GROUP_SIZE", "SPAN", "ZERO_OFFSET", "BLOCK_K")}
    # The 384 threads start with equal shares of the registers. The producer's then give most of theirs away.
    options = {"num_warps": 4, "maxnreg": 168, "launch_pdl": True}
    return {**used, "BLOCK_M": tile.block_m, "NUM_STAGES": _stages(layout, tile), **options}


def _stages(layout: Layout, tile: PipelinedTile) -> int:
    """A stage holds x, the codes, and two words for each column and group: its scale's and its zero's."""
    groups = _STEP // math.gcd(layout.group_size, _STEP)
    return min(8, _RING_BYTES // (_STEP * tile.block_m * 2 + _STEP * _COLUMNS // 2 + groups * _COLUMNS * 8))


def choose_schedule(layout: Layout, tiles: Iterable[PipelinedTile], rows: int, gpu: GpuInfo) -> Schedule | None:
    """None where expanding the weight and calling cuBLAS is faster."""
    if rows > _MOST_ROWS:
        return None
    options = (schedule for tile in tiles for schedule in schedules(layout, rows, tile, gpu))
    best = min(options, key=lambda schedule: _time(layout, rows, schedule, gpu))
    return best if _time(layout, rows, best, gpu) <= _expanding_time(layout, rows, gpu) else None


def schedules(layout: Layout, rows: int, tile: PipelinedTile, gpu: GpuInfo) -> Iterator[Schedule]:
    """Whole tiles only; or those of the last, partial wave shared by a few programs each, or among all."""
    tiles, steps, slots = _count_tiles(layout, rows, tile), layout.in_features // _STEP, gpu.multiprocessors
    yield Schedule(tile, min(tiles, slots), tiles, 1)
    rest = tiles % slots
    for sharers in (*(rest * each for each in (2, 3, 4, 6, 8)), slots):
        schedule = Schedule(tile, slots if tiles > rest else sharers, tiles - rest, sharers)
        is_small = schedule.scratch_floats * 4 < layout.in_features * layout.out_features * 2  # beside the dense weight
        if rest < sharers <= min(slots, rest * steps, rest * 12) and is_small:
            yield schedule


def _count_tiles(layout: Layout, rows: int, tile: PipelinedTile) -> int:
    return ceil_div(rows, tile.block_m) * ceil_div(layout.out_features, _COLUMNS)


def _time(layout: Layout, rows: int, schedule: Schedule, gpu: GpuInfo) -> float:
    tile, programs, whole, sharers = schedule
    steps, tiles = layout.in_features // _STEP, _count_tiles(layout, rows, tile)
    waves, rest = ceil_div(whole, programs), tiles - whole
    longest = waves * steps + ceil_div(rest * steps, sharers)
    throttling = tiles * steps * tile.block_m / gpu.multiprocessors * _THROTTLING
    time = _STARTING + longest * tile.step_time + throttling + waves * tile.block_m * _MOVING_A_ROW
    if rest:
        # Each sharer's sums are moved once, and the result too. Stretches that straddle tiles add one more.
        moves = 1 + ceil_div(sharers, rest) + bool(sharers % rest)
        time += _WAITING + moves * tile.block_m * _MOVING_A_ROW
    return time


def _expanding_time(layout: Layout, rows: int, gpu: GpuInfo) -> float:
    weights = layout.in_features * layout.out_features
    return 2 * _STARTING + weights * (_EXPANDING + rows * _DENSE_PRODUCT / gpu.multiprocessors)
