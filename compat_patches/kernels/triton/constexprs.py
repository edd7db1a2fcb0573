"""The compile-time arguments of each kernel. Layers that agree on these share the compiled code."""

from __future__ import annotations

import math
from typing import Any

from ..device import GpuInfo
from .tiles import DEQUANTIZE_TILE, Tile, Tiling

FOR_ROUTE = {"CHUNK": 1024, "num_warps": 4}
ELEMENTWISE_BLOCK_N = 512


def for_matmul(tiling: Tiling, act_order: bool, tile: Tile, gpu: GpuInfo) -> dict[str, Any]:
    return {
        **tiling.constexprs(act_order, tile),
        "BLOCK_M": tile.block_m,
        "NUM_WARPS": tile.warps,
        "ADJACENT": tile.adjacent,
        "REGROUP": tile.regroups,
        "STAGED": tile.is_staged,
        "NUM_STAGES": tile.stages,
        "USE_WGMMA": gpu.capability[0] == 9 and tile.warps >= 4,
        **launch_options(tile.warps, gpu.has_pdl and tile.block_m <= 32, tile.stages),
        **({"maxnreg": tile.registers} if tile.registers else {}),
    }


def for_act_order_gemv(tiling: Tiling, tile: Tile) -> dict[str, Any]:
    unpacking = tiling.constexprs(True, tile)
    used = {name: unpacking[name] for name in ("BITS", "ZERO_OFFSET", "N_ALIGN", "K_ALIGN", "BLOCK_N", "BLOCK_K")}
    return {**used, "NUM_WARPS": tile.warps, "num_warps": tile.warps, "num_stages": tile.stages}


def for_dequantize(tiling: Tiling, act_order: bool, gpu: GpuInfo) -> dict[str, Any]:
    return {**tiling.constexprs(act_order, DEQUANTIZE_TILE), **launch_options(DEQUANTIZE_TILE.warps, gpu.has_pdl)}


def for_elementwise(width: int, gpu: GpuInfo, **own: Any) -> dict[str, Any]:
    """For a kernel whose programs each take a stretch of one row."""
    return {"N_ALIGN": math.gcd(width, 8), "BLOCK_N": ELEMENTWISE_BLOCK_N, **own, **launch_options(2, gpu.has_pdl)}


def launch_options(warps: int, use_pdl: bool, stages: int = 1) -> dict[str, Any]:
    options = {"USE_PDL": use_pdl, "num_warps": warps, "num_stages": stages}
    return {**options, "launch_pdl": True} if use_pdl else options


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
