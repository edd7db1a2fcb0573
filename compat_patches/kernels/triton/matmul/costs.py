"""Estimates how many microseconds each way of multiplying takes. The constants were fitted to timings on an H100.

Those for Ampere's pipelined kernel were too, with its code run on that card. The preloaded loop's are from an H200.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..formats.tiles import Tile
from .schedules import HOPPER, STRETCH, Schedule, architecture_of

# Dequantizing the weight and calling cuBLAS: on one multiprocessor, for each weight.
_DEQUANTIZING = 115e-6
_DENSE_READING = 88e-6
_DENSE_ROW = 0.343e-6
_TWO_LAUNCHES = 6.0

# A program of the matmul kernel.
_STARTING = 3.0
_ROW = 42e-6  # for each input
_WAITING_ALONE = 28 * _ROW  # for each input
_ADDING_A_ROW = 700 * _ROW  # of partial sums
# Where Triton uses no tensor cores, only the number of rows decides. This is to be compared with `blocks_time`.
DEQUANTIZING_WITHOUT_TENSOR_CORES = 150 * _ROW

# The preloaded loop. In a round, each program waits for two steps' codes.
_FULL_ROUND = 5.7  # where every multiprocessor has all the programs that fit
_SHORTEST_ROUND = 3.6
_STARTING_A_WAVE, _ADDING_SPLITS = 0.9, 2.3


class _PipelinedCosts(NamedTuple):
    stretch: dict[int, float]  # for each `block_m`: a stretch of inputs, on an idle GPU
    starting: float
    waiting: float  # for the partial sums of other programs
    moving: float  # a row of a tile's sums, to or from memory
    throttling: float  # for each row and stretch of an average multiprocessor: the busier the GPU, the lower its clock
    sharing: float = 0.0  # for each row and stretch of a program that has another beside it


_HOPPER = _PipelinedCosts({16: 0.395, 32: 0.405, 64: 0.43, 128: 0.57, 256: 0.94}, 1.9, 1.15, 6.2e-3, 1.74e-3)
_AMPERE = _PipelinedCosts({16: 0.635, 32: 0.72, 64: 0.745}, 2.3, 1.7, 7.2e-3, 3.3e-3, sharing=9e-3)


def preloaded_time(k: int, tile: Tile, tiles: int, splits: int, gpu: GpuInfo) -> float:
    full_waves, rest = divmod(tiles * splits / (tile.resident * gpu.multiprocessors), 1)
    each_round = full_waves * _FULL_ROUND + (rest and max(rest * _FULL_ROUND, _SHORTEST_ROUND))
    rounds, waves = ceil_div(ceil_div(k, tile.block_k), 2 * splits), full_waves + bool(rest)
    return rounds * each_round + waves * (_STARTING_A_WAVE + _ADDING_SPLITS * (splits > 1))


def dequantize_time(shape: tuple[int, int], rows: int, gpu: GpuInfo) -> float:
    """With cuBLAS's product."""
    each = _DEQUANTIZING + math.hypot(_DENSE_READING, rows * _DENSE_ROW)
    return _TWO_LAUNCHES + math.prod(shape) * each / gpu.multiprocessors


def blocks_time(tile: Tile, rows: int) -> float:
    """For one input of one tile of columns. That decides among tiles where the GPU is full either way."""
    return ceil_div(rows, tile.block_m) * (tile.block_m + tile.unpacking) * _ROW


def tiled_time(k: int, tile: Tile, tiles: int, splits: int, rows: int, gpu: GpuInfo) -> float:
    """A multiprocessor runs programs in twos. One that is left over has no other to hide its waits."""
    each = ceil_div(tiles * splits, gpu.multiprocessors)
    products = (each * blocks_time(tile, tile.block_m) + each % 2 * _WAITING_ALONE) * k / splits
    sums = ceil_div(each, 2) * splits * min(rows, tile.block_m) * _ADDING_A_ROW if splits > 1 else 0
    return _STARTING + products + sums


def pipelined_time(k: int, schedule: Schedule, tiles: int, gpu: GpuInfo, decoding: float) -> float:
    """`decoding` is what the format adds to each stretch."""
    tile, programs, whole, sharing, reduce_group = schedule
    costs, stretches = _HOPPER if architecture_of(gpu) is HOPPER else _AMPERE, k // STRETCH
    waves, rest = ceil_div(whole, programs), tiles - whole
    longest = waves * stretches + ceil_div(rest * stretches, sharing)
    each = costs.stretch[tile.block_m] + decoding + (programs > gpu.multiprocessors) * tile.block_m * costs.sharing
    throttling = tiles * stretches * tile.block_m / gpu.multiprocessors * costs.throttling
    time, moves = costs.starting + longest * each + throttling, waves
    if rest:
        # Each program's sums are moved once, and the result too. Stretches that straddle tiles add one more.
        moves += 3 if reduce_group else 1 + ceil_div(sharing, rest) + bool(sharing % rest)
        time += costs.waiting
    return time + moves * tile.block_m * costs.moving
