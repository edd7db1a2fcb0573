"""The compile-time arguments of each kernel. Layers that agree on these share the compiled code."""

from __future__ import annotations

import math
from typing import Any

from .cards import Card
from .layouts import Layout
from .tiles import DEQUANTIZE_TILE, LARGEST_ALIGNMENT, Tile, span


def matmul_variant(layout: Layout, act_order: bool, tile: Tile, card: Card) -> dict[str, Any]:
    return {
        **_unpacking(layout, act_order, tile),
        "ROWS": tile.rows,
        "WARPS": tile.warps,
        "ADJACENT": tile.adjacent,
        "STAGES": tile.stages,
        "ASYNC_PRODUCTS": card.capability[0] == 9 and tile.warps >= 4,
        **_launch(tile, card, overlap=tile.rows <= 32),
    }


def dequantize_variant(layout: Layout, act_order: bool, card: Card) -> dict[str, Any]:
    return {**_unpacking(layout, act_order, DEQUANTIZE_TILE), **_launch(DEQUANTIZE_TILE, card, overlap=True)}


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
