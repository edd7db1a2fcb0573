"""The compile-time arguments of each kernel. Layers that agree on these share the compiled code."""

from __future__ import annotations

from typing import Any

from ...device import GpuInfo
from ..runtime.options import launch_options
from .tiles import DEQUANTIZE_TILE, Tile, Tiling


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
