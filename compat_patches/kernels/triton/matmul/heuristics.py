"""Chooses how to launch a layer, or a block of experts, for a number of rows.

Up to 32 rows a launch waits for memory, and only has to fill the card. Beyond that, the tile, the splits and expanding
the weight are compared by estimated cost. Its unit is the time that a program takes for one row of one input, and its
constants were fitted to timings on an H100.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ....formats import Layout
from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from .tiles import Tile, tiling_of

_UNPACKING = 44  # for each input
_WAITING_ALONE = 28  # for each input
_ADDING_A_ROW = 700  # of partial sums
_EXPANDING = 650  # for each input
_DENSE_ROW = 0.54  # cuBLAS, for each input
_SECOND_LAUNCH = 60_000  # partly for the host, which pays more for it than the card does
_EXPANDING_WITHOUT_TENSOR_CORES = 96  # in the unit of `Tile.unpacking`
_MOST_BLOCKS = 6  # of rows; beyond, a tile is slower than its cost says
_COLUMNS = 128  # of the program that sets the unit
_WEIGHTS_PER_TURN = 64 << 20  # unpacking as many takes about as long as one turn of the Python loop over the experts


class ExpertBlocks(NamedTuple):
    """How the slots of an MoE block, each one token's choice of one expert, are put into blocks of rows."""

    is_sorted: bool  # by expert. Otherwise each slot is a block of its own
    block_m: int
    launched: int  # enough for any routing
    busy: int  # how many blocks are likely to have work
    rows_each: int  # the slots that such a block is likely to have
    loop_is_faster: bool


def choose_expert_blocks(
    gate: Layout, tiles: list[tuple[Tile, ...]], experts: int, tokens: int, top_k: int
) -> ExpertBlocks:
    """`tiles` has those of gate_up and those of down."""
    slots = tokens * top_k
    is_sorted = tokens > 1 and 2 * slots > experts  # else too few slots share an expert to repay the sorting
    per_expert = math.ceil(1.3 * slots / experts) if is_sorted else 1  # routing is uneven
    # Both products use the same blocks, so the one with the narrower tiles chooses.
    block_m = min(cheapest_tile(own, per_expert).block_m for own in tiles)
    launched = slots // block_m + experts if is_sorted else slots
    busy = min(slots, max(experts, slots // block_m)) if is_sorted else slots
    # Each block unpacks its expert again. The loop unpacks it once, for about the price of three blocks.
    wasted = (ceil_div(per_expert, block_m) - 3) * gate.in_features * gate.out_features if block_m < 64 else 0
    return ExpertBlocks(is_sorted, block_m, launched, busy, min(per_expert, block_m), wasted > _WEIGHTS_PER_TURN)


def choose_launch(layout: Layout, tiles: tuple[Tile, ...], rows: int, gpu: GpuInfo) -> tuple[Tile, int] | None:
    """A tile and how often to split K, or None where expanding the weight once and calling cuBLAS is cheaper."""
    tile = choose_tile(tiles, rows, gpu)
    if tile is None:
        return None
    wide = [tile for tile in tiles if tile.block_m >= 32]
    costs_apply = len(wide) > 1 and layout.bits != 3  # HQQ, act-order and three bits take far more unpacking
    if rows <= 32 or not costs_apply:
        return tile, choose_splits(layout, tile, _programs(layout, tile, rows), rows, gpu)
    splits = [count for count in (1, 2, 3, 4, 6, 8) if count <= _most_splits(layout, rows)]
    wide = [tile for tile in wide if rows <= _MOST_BLOCKS * tile.block_m]
    cost, tile, count = min((_fused_cost(layout, tile, n, rows, gpu), tile, n) for tile in wide for n in splits)
    return (tile, count) if cost <= _expanding_cost(layout, rows, gpu) else None


def choose_tile(tiles: tuple[Tile, ...], rows: int, gpu: GpuInfo) -> Tile | None:
    """The cheapest tile for a layer that fills the card, or None where expanding it and calling cuBLAS is cheaper."""
    widest = tiles[-1].block_m
    if widest == 1:
        return tiles[-1] if rows * (1 + tiles[-1].unpacking) <= _EXPANDING_WITHOUT_TENSOR_CORES else None
    most_blocks = _MOST_BLOCKS if widest == 128 and gpu.capability[0] == 9 else 2 if widest == 64 else 1
    return None if rows > widest * most_blocks else cheapest_tile(tiles, rows)


def cheapest_tile(tiles: tuple[Tile, ...], rows: int) -> Tile:
    return min(tiles, key=lambda tile: ceil_div(rows, tile.block_m) * (tile.block_m + tile.unpacking))


def choose_splits(layout: Layout, tile: Tile, programs: int, rows: int, gpu: GpuInfo) -> int:
    """Splits K until the card is busy, but keeps each split long enough to repay adding up the partial sums."""
    slots = tile.resident * gpu.multiprocessors
    # Narrow tiles wait for memory and gain from a few programs too many; wide ones would need a second wave.
    to_fill = round(slots / programs) if tile.block_m <= 32 else slots // programs
    k = layout.in_features
    one_each = min(gpu.multiprocessors // programs, k // tile.shortest)
    several_each = min(to_fill, k // max(tile.shortest, 32 * tile.block_m))
    return max(1, min(max(one_each, several_each), _most_splits(layout, rows)))


def _most_splits(layout: Layout, rows: int) -> int:
    """The partial sums stay smaller than the dense weight."""
    return max(1, min(layout.in_features // (4 * rows), 16))


def _programs(layout: Layout, tile: Tile, rows: int) -> int:
    return ceil_div(rows, tile.block_m) * tiling_of(layout).column_tiles(tile)


def _fused_cost(layout: Layout, tile: Tile, splits: int, rows: int, gpu: GpuInfo) -> float:
    """A multiprocessor runs programs in twos. One that is left over has no other to hide its waits."""
    each = ceil_div(_programs(layout, tile, rows) * splits, gpu.multiprocessors)
    products = (each * (tile.block_m + _UNPACKING) + each % 2 * _WAITING_ALONE) * layout.in_features / splits
    sums = ceil_div(each, 2) * splits * min(rows, tile.block_m) * _ADDING_A_ROW
    return products + sums if splits > 1 else products


def _expanding_cost(layout: Layout, rows: int, gpu: GpuInfo) -> float:
    inputs_each = layout.in_features * layout.out_features / _COLUMNS / gpu.multiprocessors
    return inputs_each * (_EXPANDING + _DENSE_ROW * rows) + _SECOND_LAUNCH
