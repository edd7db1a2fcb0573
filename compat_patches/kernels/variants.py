"""The compile-time arguments of each kernel. Layers that agree on these share the compiled code."""

from __future__ import annotations

import math
from typing import Any

from .cards import Card
from .layouts import Layout
from .tiles import DEQUANTIZE_TILE, LARGEST_ALIGNMENT, Tile, span

ROUTE_VARIANT = {"CHUNK": 1024, "num_warps": 4}
ROW_STRETCH = 512


def matmul_variant(layout: Layout, act_order: bool, tile: Tile, card: Card, overlap: bool = True) -> dict[str, Any]:
    return {
        **_unpacking(layout, act_order, tile),
        "ROWS": tile.rows,
        "WARPS": tile.warps,
        "ADJACENT": tile.adjacent,
        "REGROUP": tile.regroups,
        "STAGES": tile.stages,
        "ASYNC_PRODUCTS": card.capability[0] == 9 and tile.warps >= 4,
        **_launch(tile, card, overlap and tile.rows <= 32),
    }


def gathering_variant(layout: Layout, tile: Tile) -> dict[str, Any]:
    unpacking = _unpacking(layout, True, tile)
    used = {name: unpacking[name] for name in ("BITS", "ZERO_OFFSET", "N_ALIGN", "K_ALIGN", "COLUMNS", "DEPTH")}
    return {**used, "WARPS": tile.warps, "num_warps": tile.warps, "num_stages": tile.stages}


def dequantize_variant(layout: Layout, act_order: bool, card: Card) -> dict[str, Any]:
    return {**_unpacking(layout, act_order, DEQUANTIZE_TILE), **_launch(DEQUANTIZE_TILE, card, overlap=True)}


def combine_variant(layout: Layout) -> dict[str, Any]:
    return {**row_variant(layout), "RANKS": 4}


def row_variant(layout: Layout) -> dict[str, Any]:
    """For a kernel that takes a layer's outputs one stretch of a row at a time."""
    return {"N_ALIGN": math.gcd(layout.out_features, 8), "COLUMNS": ROW_STRETCH, "num_warps": 2}


def _unpacking(layout: Layout, act_order: bool, tile: Tile) -> dict[str, Any]:
    hqq = layout.format == "hqq"
    return {
        "FORMAT": layout.format,
        "BITS": layout.bits,
        "GROUP": 0 if hqq or act_order or layout.groups == 1 else layout.group_size,
        "SPAN": span(layout, act_order, tile),
        "ZERO_OFFSET": layout.zero_offset,
        "ACT_ORDER": act_order,
        "N_ALIGN": 1 if hqq else math.gcd(layout.out_features, LARGEST_ALIGNMENT),
        "K_ALIGN": math.gcd(layout.in_features, LARGEST_ALIGNMENT),
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
    }


def _launch(tile: Tile, card: Card, overlap: bool) -> dict[str, Any]:
    """With `overlap`, the launch may begin while the previous kernel ends (programmatic dependent launch)."""
    overlap = overlap and card.capability[0] == 9 and card.unpacks_in_registers
    options = {"OVERLAP": overlap, "num_warps": tile.warps, "num_stages": tile.stages}
    return {**options, "launch_pdl": True} if overlap else options
