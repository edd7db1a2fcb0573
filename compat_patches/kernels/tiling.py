"""Chooses how to launch one layer for one row count.

Up to 32 rows a launch waits for memory, and only has to fill the card. Beyond that, the tile, the splits and expanding
the weight are compared by estimated cost. Its unit is the time that a program takes for one row of one input, and its
constants were fitted to timings on an H100.
"""

from __future__ import annotations

from .cards import Card
from .layouts import Layout, ceil_div
from .tiles import Tile, column_tiles

_UNPACKING = 44  # for each input
_WAITING_ALONE = 28  # for each input
_ADDING_A_ROW = 700  # of partial sums
_EXPANDING = 650  # for each input
_DENSE_ROW = 0.54  # cuBLAS, for each input
_SECOND_LAUNCH = 60_000  # partly for the host, which pays more for it than the card does
_MOST_BLOCKS = 6  # of rows; beyond, a tile is slower than its cost says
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
    splits = [count for count in (1, 2, 3, 4, 6, 8) if count <= _most_splits(layout, rows)]
    wide = [tile for tile in wide if rows <= _MOST_BLOCKS * tile.rows]
    cost, tile, count = min((_fused_cost(layout, tile, n, rows, card), tile, n) for tile in wide for n in splits)
    return (tile, count) if cost <= _expanding_cost(layout, rows, card) else None


def choose_tile(tiles: tuple[Tile, ...], rows: int, card: Card) -> Tile | None:
    """The cheapest tile for a layer that fills the card, or None where expanding it and calling cuBLAS is cheaper."""
    widest = tiles[-1].rows
    most_blocks = _MOST_BLOCKS if widest == 128 and card.capability[0] == 9 else 2 if widest >= 64 else 1
    return None if rows > widest * most_blocks else cheapest_tile(tiles, rows)


def cheapest_tile(tiles: tuple[Tile, ...], rows: int) -> Tile:
    """Each block of rows unpacks the weight again, at about the cost of 24 more rows."""
    return min(tiles, key=lambda tile: ceil_div(rows, tile.rows) * (tile.rows + 24))


def choose_splits(layout: Layout, tile: Tile, programs: int, rows: int, card: Card) -> int:
    """Splits K until the card is busy, but keeps each split long enough to repay adding up the partial sums."""
    slots = tile.resident * card.multiprocessors
    # Narrow tiles wait for memory and gain from a few programs too many; wide ones would need a second wave.
    to_fill = round(slots / programs) if tile.rows <= 32 else slots // programs
    k = layout.in_features
    one_each = min(card.multiprocessors // programs, k // tile.shortest)
    several_each = min(to_fill, k // max(tile.shortest, 32 * tile.rows))
    return max(1, min(max(one_each, several_each), _most_splits(layout, rows)))


def _most_splits(layout: Layout, rows: int) -> int:
    """The partial sums stay smaller than the dense weight."""
    return max(1, min(layout.in_features // (4 * rows), 16))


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
