"""What the formats share that are stored row by row. words/in_rows.py says which functions each must add."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch

from ....formats import RowLayout
from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from .tiles import Tile
from .tiling import HALVES, Tiling
from .words.fragments import diagonal_sums, fragment_sums
from .words.in_rows import decoding_of, gemv_in_rows, unpack_rows


class RowTiling(Tiling):
    layout: RowLayout
    unpack, gemv, fragments, diagonal = unpack_rows, gemv_in_rows, fragment_sums, diagonal_sums
    functions: ClassVar[dict[str, Any]]  # `pairs_of`, `scale_pointers` and `scale_of`

    dequantize_tile = Tile(block_m=0, block_n=16, block_k=256, warps=4, stages=1)
    most_plain_grouped_rows = 16
    scales_runs = True  # False where `column_scales` does it all

    def __init__(self, layout: RowLayout, act_order: bool, scale_words: int = 1) -> None:
        """`scale_words` says how many of the two `scale_pointers` are read."""
        super().__init__(layout, act_order)
        self.scale_words, self.pipelined = scale_words, decoding_of(layout.bits, scale_words)

    def obstacle(self) -> str | None:
        """A thread reads 16 bytes of a row, which need scales of their own."""
        layout, inputs = self.padded_layout(), 128 // self.layout.bits
        if layout.in_features % inputs or self.longest_run() < 16:
            return f"the Triton kernels read the inputs of the format {layout.name} {inputs} at a time"
        return None

    def can_be_pipelined(self, dtypes: tuple[torch.dtype, ...]) -> bool:
        return self.side_span(64) >= 32 and super().can_be_pipelined(dtypes)

    def longest_run(self) -> int:
        return math.gcd(self.layout.run, 128)

    def span(self, block_k: int) -> int:
        return math.gcd(self.longest_run(), block_k)

    def scales_sums(self, tile: Tile) -> bool:
        if tile.loop in ("fragments", "diagonal"):  # if the inputs of four lanes have one scale
            return self.longest_run() >= 512 // self.layout.bits
        return super().scales_sums(tile)

    def constants(self) -> dict[str, Any]:
        own = {"SCALE_RUN": self.longest_run(), "SCALE_WORDS": self.scale_words, "SCALES_RUNS": self.scales_runs}
        return {**super().constants(), **own, **self.functions}

    def operand_constants(self, dtypes: tuple[torch.dtype, ...]) -> dict[str, Any]:
        return {"SCALE_BITS": 8 * dtypes[1].itemsize, "SCALE_DTYPE": HALVES.get(dtypes[1])}

    def values_dtype(self, tile: Tile, dtype: torch.dtype) -> torch.dtype:
        return torch.float16 if tile.loop == "gemv" else dtype  # those GPUs have no arithmetic in bfloat16

    def usable_tiles(self, gpu: GpuInfo, dtype: torch.dtype, width: int) -> tuple[Tile, ...]:
        """The fragments' loop has tensor cores on a T4 too, in every release of Triton."""
        if dtype is torch.float32:
            return ()
        if gpu.capability < (7, 5) or (gpu.capability == (7, 5) and dtype is torch.bfloat16):
            return self.gemv_tiles()
        tiles = (self.diagonal_tile(is_wide=width >= 128 * gpu.multiprocessors), *self.fragment_tiles())
        if gpu.interpreted:  # whose time goes by the number of programs
            return tuple(tile._replace(block_n=64, block_k=tile.block_k // tile.warps * 2, warps=2) for tile in tiles)
        return tiles

    def gemv_tiles(self) -> tuple[Tile, ...]:
        return (Tile(1, 8, 512, warps=4, stages=1, resident=7, unpacking=23, loop="gemv"),)

    def diagonal_tile(self, is_wide: bool) -> Tile:
        """With the most warps that are idle for less than an eighth of their steps.

        A wide layer fills the GPU with programs of one warp, which leave most time for decoding 4-bit codes.
        """
        each = 4096 // self.layout.bits  # inputs of a warp in a step
        steps = ceil_div(self.layout.in_features, each)
        counts = (1,) if is_wide and self.layout.bits == 4 else (4, 2, 1)
        warps = next(count for count in counts if 7 * (-steps % count) < steps)
        return Tile(1, 4, warps * each, warps, stages=1, loop="diagonal", registers=64)

    def fragment_tiles(self) -> tuple[Tile, ...]:
        """More rows take more columns, so that each input that is loaded serves more of them."""
        each = 512 // self.layout.bits  # inputs of a warp in a step
        return (
            Tile(8, 32, 4 * each, 4, stages=1, resident=4, loop="fragments", registers=128),
            Tile(16, 32, 4 * each, 4, stages=1, resident=4, loop="fragments", registers=128),
            Tile(32, 64, 4 * each, 4, stages=1, resident=2, loop="fragments", registers=248),
        )
