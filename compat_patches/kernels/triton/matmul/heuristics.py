"""Chooses how to launch a layer, or a block of experts, for a number of rows.

Up to 32 rows the matmul kernel waits for memory, and only has to fill the card. All else goes by costs.py.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..formats.tiles import Tile
from . import costs
from .product import Product
from .schedules import PipelinedTile, Schedule, schedules

_MOST_BLOCKS = 6  # of rows; beyond, a tile is slower than its cost says
MOST_PIPELINED_ROWS = 4096  # beyond, dequantizing the weight costs too little to matter
_WEIGHTS_PER_TURN = 64 << 20  # unpacking as many takes about as long as one turn of the Python loop over the experts


class ExpertBlocks(NamedTuple):
    """How the slots of an MoE block, each one token's choice of one expert, are put into blocks of rows."""

    is_sorted: bool  # by expert. Otherwise each slot is a block of its own
    block_m: int
    launched: int  # enough for any routing
    busy: int  # how many blocks are likely to have work
    rows_each: int  # the slots that such a block is likely to have
    is_pipelined: bool = False
    loop_is_faster: bool = False


def choose_expert_blocks(
    products: Sequence[Product],
    tiles: Sequence[Sequence[Tile]],
    pipelined: Sequence[PipelinedTile],
    experts: int,
    tokens: int,
    top_k: int,
) -> ExpertBlocks:
    """`tiles` are those of each product. They all use the same blocks, and all have the `pipelined` tiles."""
    slots = tokens * top_k
    is_sorted = tokens > 1 and 2 * slots > experts  # else too few slots share an expert to repay the sorting
    per_expert = math.ceil(1.3 * slots / experts) if is_sorted else 1  # routing is uneven

    def blocks_of(block_m: int, is_pipelined: bool = False) -> ExpertBlocks:
        launched = slots // block_m + experts if is_sorted else slots
        busy = min(slots, max(experts, slots // block_m)) if is_sorted else slots
        return ExpertBlocks(is_sorted, block_m, launched, busy, min(per_expert, block_m), is_pipelined)

    if pipelined and all(per_expert > product.most_plain_rows for product in products):
        tile = next((tile for tile in pipelined if tile.block_m >= per_expert), pipelined[-1])
        return blocks_of(tile.block_m, is_pipelined=True)
    block_m = min(cheapest_tile(own, per_expert).block_m for own in tiles)
    # Each block unpacks its expert again. The loop unpacks it once, for about the price of three blocks.
    wasted = (ceil_div(per_expert, block_m) - 3) * math.prod(products[-1].shape) if block_m < 64 else 0
    return blocks_of(block_m)._replace(loop_is_faster=wasted > _WEIGHTS_PER_TURN)


def choose_schedule(product: Product, tiles: Sequence[PipelinedTile], rows: int) -> Schedule | None:
    """None where dequantizing the weight and calling cuBLAS is faster."""
    if rows > MOST_PIPELINED_ROWS:
        return None
    shape, gpu = product.shape, product.gpu

    def time(schedule: Schedule) -> float:
        count = product.count_tiles(schedule.tile, rows)
        return costs.pipelined_time(shape[0], schedule, count, gpu, product.tiling.decoding_time)

    best = min(
        (each for tile in tiles for each in schedules(shape, tile, product.count_tiles(tile, rows), gpu)), key=time
    )
    return best if time(best) <= costs.dequantize_time(shape, rows, gpu) else None


def choose_launch(product: Product, tiles: Sequence[Tile], rows: int) -> tuple[Tile, int] | None:
    """A tile and how often to split K, or None where dequantizing the weight and calling cuBLAS is faster."""
    (k, _), gpu = product.shape, product.gpu
    tile = choose_tile(tiles, rows, gpu)
    if tile is None:
        return None
    wide = [tile for tile in tiles if tile.block_m >= 32]
    if rows <= 32 or len(wide) < 2 or product.tiling.is_slow_to_unpack():
        return tile, choose_splits(k, tile, product.count_tiles(tile, rows), rows, gpu)
    time, tile, splits = min(
        (costs.tiled_time(k, tile, product.count_tiles(tile, rows), splits, rows, gpu), tile, splits)
        for tile in wide
        for splits in (1, 2, 3, 4, 6, 8)
        if rows <= _MOST_BLOCKS * tile.block_m and splits <= _most_splits(k, rows)
    )
    return (tile, splits) if time <= costs.dequantize_time(product.shape, rows, gpu) else None


def choose_preloading(product: Product, tiles: Sequence[Tile], blocks: int) -> tuple[Tile, int]:
    """A tile of the preloaded loop, and how often to split K, for so many single rows."""
    k = product.shape[0]

    def time(choice: tuple[Tile, int]) -> float:
        tile, splits = choice
        return costs.preloaded_time(k, tile, blocks * product.count_tiles(tile, 1), splits, product.gpu)

    counts = range(1, _most_splits(k, 1) + 1)
    return min(((tile, n) for n in counts for tile in tiles if n <= ceil_div(k, tile.block_k)), key=time)


def choose_tile(tiles: Sequence[Tile], rows: int, gpu: GpuInfo) -> Tile | None:
    """The cheapest tile for a layer that fills the card, or None where dequantizing it is cheaper."""
    widest = tiles[-1]
    if widest.loop == "gemv":
        return widest if costs.blocks_time(widest, rows) <= costs.DEQUANTIZING_WITHOUT_TENSOR_CORES else None
    is_wide = widest.block_m == 64 or widest.loop == "fragments"
    most_blocks = _MOST_BLOCKS if widest.block_m == 128 and gpu.capability[0] == 9 else 2 if is_wide else 1
    return None if rows > widest.block_m * most_blocks else cheapest_tile(tiles, rows)


def cheapest_tile(tiles: Sequence[Tile], rows: int) -> Tile:
    return min(tiles, key=lambda tile: costs.blocks_time(tile, rows))


def choose_splits(k: int, tile: Tile, programs: int, rows: int, gpu: GpuInfo) -> int:
    """Splits K until the card is busy, but keeps each split long enough to repay adding up the partial sums."""
    if tile.loop == "diagonal":
        return 1
    slots = tile.resident * gpu.multiprocessors
    # Narrow tiles wait for memory and gain from a few programs too many; wide ones would need a second wave.
    to_fill, rounded = slots // programs, round(slots / programs)
    if tile.block_m <= 32 and (not to_fill or _busiest(programs, rounded, gpu) <= _busiest(programs, to_fill, gpu)):
        to_fill = rounded
    one_each = min(gpu.multiprocessors // programs, k // tile.shortest)
    several_each = min(to_fill, k // max(tile.shortest, 32 * tile.block_m))
    return max(1, min(max(one_each, several_each), _most_splits(k, rows)))


def _busiest(tiles: int, splits: int, gpu: GpuInfo) -> float:
    """How many whole tiles' work the busiest multiprocessor gets."""
    return ceil_div(tiles * splits, gpu.multiprocessors) / splits


def _most_splits(k: int, rows: int) -> int:
    """The partial sums stay smaller than the dense weight."""
    return max(1, min(k // (4 * rows), 16))
