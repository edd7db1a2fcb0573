"""Chooses how to launch one layer for one row count.

Up to 32 rows a launch waits for memory, and only has to fill the card. Beyond that, the tile, the splits and expanding
the weight are compared by estimated cost. Its unit is the time that a program takes for one row of one input, and its
constants were fitted to timings on an H100.
"""

from __future__ import annotations

from .cards import Card
from .layouts import Layout, ceil_div
from .tiles import Tile, choose_splits, choose_tile, column_tiles, most_splits

_UNPACKING = 44  # for each input
_WAITING_ALONE = 28  # for each input
_ADDING_A_ROW = 700  # of partial sums
_EXPANDING = 650  # for each input
_DENSE_ROW = 0.54  # cuBLAS, for each input
_SECOND_LAUNCH = 60_000  # partly for the host, which pays more for it than the card does
_MOST_BLOCKS = 6  # of rows; beyond, a narrow tile is slower than its cost says
_COLUMNS = 128  # of the program that sets the unit


def choose_tiling(layout: Layout, tiles: tuple[Tile, ...], rows: int, card: Card) -> tuple[Tile, int] | None:
    """A tile and how often to split K, or None where expanding the weight once and calling cuBLAS is cheaper."""
    tile = choose_tile(tiles, rows, card)
    if tile is None:
        return None
    wide = [tile for tile in tiles if tile.rows >= 32]
    costs_apply = len(wide) > 1 and layout.bits != 3  # HQQ, act-order and three bits take far more unpacking
    if rows <= 32 or not costs_apply:
        return tile, choose_splits(layout, tile, _programs(layout, tile, rows), rows, card)
    splits = [count for count in (1, 2, 3, 4, 6, 8) if count <= most_splits(layout, rows)]
    wide = [tile for tile in wide if rows <= _MOST_BLOCKS * tile.rows]
    cost, tile, count = min((_fused_cost(layout, tile, n, rows, card), tile, n) for tile in wide for n in splits)
    return (tile, count) if cost <= _expanding_cost(layout, rows, card) else None


def _programs(layout: Layout, tile: Tile, rows: int) -> int:
    return ceil_div(rows, tile.rows) * column_tiles(layout, tile)


def _fused_cost(layout: Layout, tile: Tile, splits: int, rows: int, card: Card) -> float:
    """A multiprocessor runs programs in twos. One that is left over has no other to hide its waits."""
    each = ceil_div(_programs(layout, tile, rows) * splits, card.multiprocessors)
    products = (each * (tile.rows + _UNPACKING) + each % 2 * _WAITING_ALONE) * layout.in_features / splits
    sums = ceil_div(each, 2) * splits * min(rows, tile.rows) * _ADDING_A_ROW
    return products + sums if splits > 1 else products


def _expanding_cost(layout: Layout, rows: int, card: Card) -> float:
    inputs_each = layout.in_features * layout.out_features / _COLUMNS / card.multiprocessors
    return inputs_each * (_EXPANDING + _DENSE_ROW * rows) + _SECOND_LAUNCH
