"""Which layers the kernels for many rows take (jit/pipelined), and how their tiles are divided among the programs.

The choice goes by estimated microseconds. Their constants were fitted to timings on an H100, for Ampere's kernel too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ....formats import Layout
from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ...interface import WeightSpec
from .tiles import DEQUANTIZE_TILE, tiling_of

_MOST_ROWS = 4096  # beyond, expanding the weight costs too little to matter
_COLUMNS = 128  # of a tile
_STRETCH = 128  # the inputs that a time is given for
# How many programs may add up one tile together. They wait for each other, so all must be running at once. The smallest
# share of a GPU that CUDA gives a stream has room for eight: 8 multiprocessors on Hopper, else 4 with two each.
_TEAMS = range(3, 9)
_HALVES = (torch.float16, torch.bfloat16)

# Expanding the weight and calling cuBLAS: on one multiprocessor, for each weight.
_EXPANDING = 115e-6
_DENSE_READING = 88e-6
_DENSE_ROW = 0.343e-6
_TWO_LAUNCHES = 6.0


class PipelinedTile(NamedTuple):
    block_m: int
    block_k: int
    time: float  # for a stretch of inputs, on an idle GPU


class Architecture(NamedTuple):
    tiles: tuple[PipelinedTile, ...]
    resident: int  # programs on a multiprocessor
    ring_bytes: int  # a program's shared memory, less what a finished tile passes through
    options: dict[str, Any]  # for the compiler
    starting: float
    waiting: float  # for the partial sums of other programs
    moving: float  # a row of a tile's sums, to or from memory
    throttling: float  # for each row and stretch of an average multiprocessor: the busier the GPU, the lower its clock
    sharing: float = 0.0  # for each row and stretch of a program that has another beside it


HOPPER = Architecture(
    tiles=(
        PipelinedTile(16, 128, 0.395),
        PipelinedTile(32, 128, 0.405),
        PipelinedTile(64, 128, 0.43),
        PipelinedTile(128, 128, 0.57),
        PipelinedTile(256, 64, 0.94),
    ),
    resident=1,
    ring_bytes=218 << 10,
    # The 384 threads start with equal shares of the registers. The producer's then give most of theirs away.
    options={"maxnreg": 168, "launch_pdl": True},
    starting=1.9,
    waiting=1.15,
    moving=6.2e-3,
    throttling=1.74e-3,
)
AMPERE = Architecture(
    tiles=(PipelinedTile(16, 64, 0.635), PipelinedTile(32, 64, 0.72), PipelinedTile(64, 64, 0.745)),
    resident=2,
    ring_bytes=44 << 10,  # two programs fit into a consumer card's 100 KB
    options={},
    starting=2.3,
    waiting=1.7,
    moving=7.2e-3,
    throttling=3.3e-3,
    sharing=9e-3,
)


class Schedule(NamedTuple):
    """jit/pipelined explains `whole` and `sharers` in schedule.py, and `team` in epilogue.py."""

    tile: PipelinedTile
    programs: int
    whole: int
    sharers: int = 1
    team: int = 0

    @property
    def scratch_floats(self) -> int:
        """The flags, then a tile of partial sums for each program that may pass some on."""
        return self.programs * 32 + self.sharers * self.tile.block_m * _COLUMNS if self.sharers > 1 else 0


def architecture_of(gpu: GpuInfo) -> Architecture:
    return HOPPER if gpu.capability[0] == 9 else AMPERE


def most_plain_rows(spec: WeightSpec, dtype: torch.dtype, gpu: GpuInfo) -> float:
    """Up to here, the tiles of jit/matmul.py serve. Infinite for a weight or a GPU that these kernels do not take."""
    tiling, (_, scales, zeros) = tiling_of(spec.layout), spec.dtypes[:3]
    has_halves = dtype in _HALVES and scales in _HALVES and zeros in (scales, torch.int32)
    is_taken = gpu.has_pipelined_kernel and has_halves and tiling.can_be_pipelined(spec.act_order)
    return tiling.most_plain_rows if is_taken else math.inf


def tiles_for(spec: WeightSpec, dtype: torch.dtype, gpu: GpuInfo) -> tuple[PipelinedTile, ...]:
    """Narrowest first, or none."""
    return tuple(tile for tile in architecture_of(gpu).tiles if tile.block_m > most_plain_rows(spec, dtype, gpu))


def constexprs(layout: Layout, tile: PipelinedTile, gpu: GpuInfo) -> dict[str, Any]:
    architecture = architecture_of(gpu)
    unpacking = tiling_of(layout).constexprs(False, DEQUANTIZE_TILE._replace(block_k=tile.block_k))
    used = {name: unpacking[name] for name in ("FORMAT", "GROUP_SIZE", "SPAN", "ZERO_OFFSET", "BLOCK_K")}
    # A stage holds x, the codes, and two words for each column and group: its scale's and its zero's.
    groups = tile.block_k // math.gcd(layout.group_size, tile.block_k)
    stage_bytes = tile.block_k * (tile.block_m * 2 + _COLUMNS // 2) + groups * _COLUMNS * 8
    stages = min(8, architecture.ring_bytes // stage_bytes)
    return {**used, "BLOCK_M": tile.block_m, "NUM_STAGES": stages, "num_warps": 4, **architecture.options}


def choose_schedule(layout: Layout, tiles: Iterable[PipelinedTile], rows: int, gpu: GpuInfo) -> Schedule | None:
    """None where expanding the weight and calling cuBLAS is faster."""
    if rows > _MOST_ROWS:
        return None
    options = (schedule for tile in tiles for schedule in schedules(layout, rows, tile, gpu))
    best = min(options, key=lambda schedule: _time(layout, rows, schedule, gpu))
    return best if _time(layout, rows, best, gpu) <= _expanding_time(layout, rows, gpu) else None


def schedules(layout: Layout, rows: int, tile: PipelinedTile, gpu: GpuInfo) -> Iterator[Schedule]:
    """Whole tiles only; or those of the last, partial wave shared by a few programs each, or among all."""
    tiles, slots = _count_tiles(layout, rows, tile), gpu.multiprocessors * architecture_of(gpu).resident
    yield Schedule(tile, min(tiles, slots), tiles)
    rest, most_each = tiles % slots, min(layout.in_features // _STRETCH, _TEAMS[-1])
    for sharers in dict.fromkeys((*(rest * each for each in (2, 3, 4, 6, 8)), slots)):
        if rest < sharers <= min(slots, rest * most_each):
            team = sharers // rest if sharers % rest == 0 and sharers // rest in _TEAMS else 0
            schedule = Schedule(tile, slots if tiles > rest else sharers, tiles - rest, sharers, team)
            if schedule.scratch_floats * 4 < layout.in_features * layout.out_features * 2:  # the dense weight's size
                yield schedule


def _count_tiles(layout: Layout, rows: int, tile: PipelinedTile) -> int:
    return ceil_div(rows, tile.block_m) * ceil_div(layout.out_features, _COLUMNS)


def _time(layout: Layout, rows: int, schedule: Schedule, gpu: GpuInfo) -> float:
    (tile, programs, whole, sharers, team), costs = schedule, architecture_of(gpu)
    stretches, tiles = layout.in_features // _STRETCH, _count_tiles(layout, rows, tile)
    waves, rest = ceil_div(whole, programs), tiles - whole
    longest = waves * stretches + ceil_div(rest * stretches, sharers)
    each = tile.time + (programs > gpu.multiprocessors) * tile.block_m * costs.sharing
    throttling = tiles * stretches * tile.block_m / gpu.multiprocessors * costs.throttling
    time, moves = costs.starting + longest * each + throttling, waves
    if rest:
        # Each sharer's sums are moved once, and the result too. Stretches that straddle tiles add one more.
        moves += 3 if team else 1 + ceil_div(sharers, rest) + bool(sharers % rest)
        time += costs.waiting
    return time + moves * tile.block_m * costs.moving


def _expanding_time(layout: Layout, rows: int, gpu: GpuInfo) -> float:
    weights = layout.in_features * layout.out_features
    return _TWO_LAUNCHES + weights * (_EXPANDING + math.hypot(_DENSE_READING, rows * _DENSE_ROW)) / gpu.multiprocessors
