"""The tiles for each layout and card, and the grids that they make. Nothing is tuned at run time."""

from __future__ import annotations

import math
from typing import NamedTuple

from .cards import Card
from .layouts import Layout, ceil_div


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    adjacent: int = 1  # columns that one thread holds from the same words
    resident: int = 2  # programs that a multiprocessor needs to be busy
    regroups: bool = False  # whether k is reordered for the tensor cores' sake
    shortest: int = 1024  # inputs that a split needs to repay adding up the partial sums

    @property
    def gathers(self) -> bool:
        """Whether this is a tile of the gathering kernel."""
        return self.rows == 1


DEQUANTIZE_TILE = Tile(rows=0, columns=128, depth=64, warps=4, stages=1)
LARGEST_ALIGNMENT = 128


def fused_tiles(layout: Layout, act_order: bool, card: Card) -> tuple[Tile, ...]:
    """Every tile that a layer can need, narrowest first. They do not depend on its size."""
    if not card.unpacks_in_registers:  # Triton 3.1 cannot stage a load whose address comes from another
        return (Tile(16, 128, 64, warps=4, stages=1 if act_order else 2, resident=4),)
    if layout.format == "hqq":
        # A scale and a zero for every weight fill the 99 KB of shared memory that consumer cards have.
        cramped = card.capability[1] > 0 and span(layout, False, DEQUANTIZE_TILE) == 1
        return tuple(tile._replace(stages=2) if cramped else tile for tile in _hqq_tiles(layout))
    if act_order or span(layout, act_order, DEQUANTIZE_TILE) < 16:  # scales outweigh the codes, so a step is short
        tiles = tuple(
            Tile(rows, 64, 64, 2, 5 if act_order else 3, adjacent=4, resident=4, shortest=shortest)
            for rows, shortest in ((8, 512), (16, 1024), (32, 1024))
        )
        return (_gathering_tile(layout), *tiles) if act_order and layout.bits != 3 else tiles
    adjacent = 8 if layout.format == "awq" else 4
    lean = layout.bits in (2, 4)  # the other widths take more unpacking, or more shared memory
    regroups = lean and card.triton <= (3, 7)  # Triton 3.9 has no need of it
    resident = 4 if layout.bits < 4 else 2  # narrow codes take more arithmetic per byte
    return (
        Tile(8, 128, 128, 2, 4, adjacent, resident, regroups, shortest=512),
        Tile(16, 128, 128, 2, 4, adjacent, 2, regroups, shortest=512) if lean else Tile(16, 128, 128, 4, 4, adjacent),
        Tile(32, 128, 128, 4, 3, adjacent=4, shortest=512),
        Tile(64, 128, 128, 4, 3, adjacent=4),
        Tile(128, 128, 64, 4, 4, adjacent=4),
    )


def _gathering_tile(layout: Layout) -> Tile:
    """A thread takes one row of `qweight`, and the columns of one word of zeros."""
    fields, warps = 32 // layout.bits, 8
    return Tile(1, 16 * fields, 2 * warps * fields, warps, stages=1, shortest=512)


def _hqq_tiles(layout: Layout) -> tuple[Tile, ...]:
    slots = min(layout.codes_per_hqq_word, 4)
    narrow = Tile(8, 128, 64, 2, 4, adjacent=slots, resident=4, shortest=512)
    middle = {
        2: Tile(16, 64, 128, 2, 3, adjacent=slots),
        3: Tile(16, 64, 64, 1, 3, adjacent=slots, resident=8),
        4: Tile(16, 32, 128, 1, 3, adjacent=slots, resident=4),
    }
    return narrow, middle[layout.bits], Tile(64, 128, 64, 4, 2 if layout.bits == 3 else 3, adjacent=slots)


def scratch_floats(tile: Tile, grid: tuple[int, int, int], rows: int) -> int:
    """Room for the counters and the partial sums, as `store_sums` lays them out."""
    blocks, columns, splits = grid
    return ceil_div(blocks * columns, 16) * 32 + splits * rows * columns * tile.columns if splits > 1 else 0


def span(layout: Layout, act_order: bool, tile: Tile) -> int:
    """How many weights of a tile share a scale: along K, or for HQQ along N."""
    if layout.format == "hqq":
        sharing = ceil_div(_hqq_word_rows(layout), hqq_period(layout))
        return min(16, 1 << (sharing - 1).bit_length())
    if act_order:
        return 1
    return tile.depth if layout.groups == 1 else math.gcd(layout.group_size, tile.depth)


def column_tiles(layout: Layout, tile: Tile) -> int:
    if layout.format != "hqq":
        return ceil_div(layout.out_features, tile.columns)
    period, shared, slots = hqq_period(layout), span(layout, False, tile), min(layout.codes_per_hqq_word, 4)
    passes = ceil_div(layout.codes_per_hqq_word, slots)
    laps = ceil_div(ceil_div(_hqq_word_rows(layout), period), shared)
    return passes * laps * ceil_div(period, tile.columns // slots // shared)


def hqq_period(layout: Layout) -> int:
    """Rows of an HQQ `qweight` that lie this far apart belong to the same groups."""
    return layout.groups // math.gcd(layout.groups, layout.codes_per_hqq_word) if layout.format == "hqq" else 1


def _hqq_word_rows(layout: Layout) -> int:
    return ceil_div(layout.out_features, layout.codes_per_hqq_word)
