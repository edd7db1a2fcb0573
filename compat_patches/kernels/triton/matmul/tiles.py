"""The tiles in which the kernels go through each format, on each GPU. Nothing is tuned at run time."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ....formats import AwqLayout, FloatZerosLayout, GptqLayout, HqqLayout, Layout
from ....formats.bit_fields import ceil_div
from ...device import GpuInfo


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    adjacent: int = 1  # columns that one thread holds from the same words
    resident: int = 2  # programs that a multiprocessor needs to be busy
    regroups: bool = False  # whether k is reordered for the tensor cores' sake
    shortest: int = 1024  # inputs that a split needs to repay adding up the partial sums
    unpacking: int = 24  # what each block of rows pays to unpack the weight again, as a number of rows
    is_staged: bool = False  # whether jit/staged.py runs it
    registers: int = 0  # for each thread, where the compiler would choose badly

    @property
    def is_gemv(self) -> bool:
        """Whether this is a tile of a kernel for one row, which uses no tensor cores."""
        return self.block_m == 1


DEQUANTIZE_TILE = Tile(block_m=0, block_n=128, block_k=64, warps=4, stages=1)
_LARGEST_ALIGNMENT = 128


class Tiling:
    """How the kernels go through one layout. This base is for the formats whose groups run along the inputs."""

    expands_transposed = False  # whether the dequantize kernel writes [N, K]
    period = 1  # see HqqTiling
    most_plain_rows = 8  # beyond, jit/pipelined is faster where it runs
    _narrow_adjacent = 4  # `Tile.adjacent` for up to 16 rows
    _has_staged_form = True

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def obstacle(self) -> str | None:
        return None

    def padded_layout(self) -> Layout:
        """The nearest layout whose sizes the kernels can read."""
        return self.layout

    def usable_tiles(self, act_order: bool, gpu: GpuInfo, dtype: torch.dtype) -> tuple[Tile, ...]:
        """Without tensor cores, a tile of several rows is slower than expanding the weight."""
        tiles = self.tiles(act_order, gpu) if dtype is not torch.float32 else ()
        return tiles if gpu.has_tensor_cores(dtype) else tuple(tile for tile in tiles if tile.is_gemv)

    def tiles(self, act_order: bool, gpu: GpuInfo) -> tuple[Tile, ...]:
        """Every tile that a layer can need, narrowest first. They do not depend on its size."""
        if gpu.unpacks_in_registers:
            return (*(self._gemv_tiles(act_order) if act_order else ()), *self._register_tiles(act_order, gpu))
        if self._has_staged_form and self.layout.bits == 4 and (step := self._longest_run(act_order)) >= 32:
            staged = Tile(16, 128, step, 4, 1, resident=3, shortest=512, is_staged=True)
            return *self._gemv_tiles(act_order), staged, staged._replace(block_m=32, resident=2)
        # Triton 3.1 cannot prefetch a load whose address comes from another.
        return *self._gemv_tiles(act_order), Tile(16, 128, 64, warps=4, stages=1 if act_order else 2, resident=4)

    def can_be_pipelined(self, act_order: bool) -> bool:
        """Whether jit/pipelined reads this layout."""
        k, n = self.layout.shape
        return self.layout.bits == 4 and self._longest_run(act_order) >= 32 and k % 128 == 0 and n % 32 == 0

    def code_matrix(self, inputs: int, outputs: int) -> tuple[torch.dtype, list[int]]:
        """The type and shape in which jit/pipelined reads the codes of so many inputs and outputs."""
        return torch.int32, [inputs // 8, outputs]

    def span(self, act_order: bool, tile: Tile) -> int:
        """How many weights of a tile share a scale."""
        if act_order:
            return 1
        return tile.block_k if self.layout.groups == 1 else math.gcd(self.layout.group_size, tile.block_k)

    def column_tiles(self, tile: Tile) -> int:
        return ceil_div(self.layout.out_features, tile.block_n)

    def constexprs(self, act_order: bool, tile: Tile) -> dict[str, Any]:
        """What `unpack` must know at compile time. jit/__init__.py explains each."""
        layout = self.layout
        return {
            "FORMAT": layout.name,
            "BITS": layout.bits,
            "GROUP_SIZE": 0 if act_order or layout.groups == 1 else layout.group_size,
            "SPAN": self.span(act_order, tile),
            "ZERO_OFFSET": 0,
            "ACT_ORDER": act_order,
            "N_ALIGN": math.gcd(layout.out_features, _LARGEST_ALIGNMENT),
            "K_ALIGN": math.gcd(layout.in_features, _LARGEST_ALIGNMENT),
            "BLOCK_N": tile.block_n,
            "BLOCK_K": tile.block_k,
        }

    def _longest_run(self, act_order: bool) -> int:
        """How many neighbouring inputs, up to 128, always share a group."""
        return 1 if act_order else math.gcd(self.layout.in_features, self.layout.group_size, 128)

    def _gemv_tiles(self, act_order: bool) -> tuple[Tile, ...]:
        """A thread takes a run of 32 inputs, and eight columns."""
        if self._longest_run(act_order) < 32:
            return ()
        return (Tile(1, 128, 256, warps=4, stages=1, resident=7, shortest=256, unpacking=15),)

    def _register_tiles(self, act_order: bool, gpu: GpuInfo) -> tuple[Tile, ...]:
        bits, adjacent = self.layout.bits, self._narrow_adjacent
        if self.span(act_order, DEQUANTIZE_TILE) < 16:  # the scales outweigh the codes, so a step is short
            return tuple(
                Tile(block_m, 64, 64, 2, 5 if act_order else 3, adjacent=4, resident=4, shortest=shortest)
                for block_m, shortest in ((8, 512), (16, 1024), (32, 1024))
            )
        lean = bits in (2, 4)  # the other widths take more unpacking, or more shared memory
        regroups = lean and gpu.triton <= (3, 7)  # Triton 3.9 has no need of it
        resident = 4 if bits < 4 else 2  # narrow codes take more arithmetic per byte
        sixteen = Tile(16, 128, 128, 2, 4, adjacent, 2, regroups, 512) if lean else Tile(16, 128, 128, 4, 4, adjacent)
        narrow = [Tile(8, 128, 128, 2, 4, adjacent, resident, regroups, shortest=512), sixteen]
        if bits == 4 and self._longest_run(act_order) == 64:  # a step within one group scales its sums, not its weights
            narrow = [tile._replace(block_k=64, stages=7) for tile in narrow]
        return (
            *narrow,
            Tile(32, 128, 128, 4, 3, adjacent=4, shortest=512),
            Tile(64, 128, 128, 4, 3, adjacent=4),
            Tile(128, 128, 64, 4, 4, adjacent=4),
        )


class AwqTiling(Tiling):
    most_plain_rows = 16
    _narrow_adjacent = 8

    def code_matrix(self, inputs: int, outputs: int) -> tuple[torch.dtype, list[int]]:
        return torch.int16, [inputs, outputs // 4]

    def _gemv_tiles(self, act_order: bool) -> tuple[Tile, ...]:
        # Triton 3.2 would take 96, which leaves room for five programs instead of seven.
        return tuple(tile._replace(registers=72) for tile in super()._gemv_tiles(act_order))


class GptqTiling(Tiling):
    layout: GptqLayout

    def padded_layout(self) -> Layout:
        """The kernels read whole runs of 32 inputs and outputs."""
        k, n = self.layout.shape
        return replace(self.layout, in_features=k + -k % 32, out_features=n + -n % 32)

    def constexprs(self, act_order: bool, tile: Tile) -> dict[str, Any]:
        return {**super().constexprs(act_order, tile), "ZERO_OFFSET": self.layout.zero_offset}

    def _gemv_tiles(self, act_order: bool) -> tuple[Tile, ...]:
        if not act_order or self.layout.bits == 3:
            return super()._gemv_tiles(act_order)
        # In the act-order kernel, a thread takes one row of `qweight`, and the columns of one word of zeros.
        fields, warps = 32 // self.layout.bits, 8
        return (Tile(1, 16 * fields, 2 * warps * fields, warps, stages=1, shortest=512),)


class FloatZerosTiling(GptqTiling):
    _has_staged_form = False

    def _register_tiles(self, act_order: bool, gpu: GpuInfo) -> tuple[Tile, ...]:
        # ptxas would make do with far fewer registers, and have fewer loads in flight.
        tiles = super()._register_tiles(act_order, gpu)
        return tuple(tile._replace(registers=200) if tile.block_m <= 16 and tile.regroups else tile for tile in tiles)


class HqqTiling(Tiling):
    """jit/unpack/hqq.py explains periods, laps, slots and passes."""

    layout: HqqLayout
    expands_transposed = True

    def __init__(self, layout: HqqLayout) -> None:
        super().__init__(layout)
        self.period = layout.groups // math.gcd(layout.groups, layout.codes_per_word)
        self._slots = min(layout.codes_per_word, 4)
        self._rows_per_phase = ceil_div(layout.word_rows, self.period)

    def obstacle(self) -> str | None:
        return "the Triton kernels read HQQ's inputs four at a time" if self.layout.in_features % 4 else None

    def span(self, act_order: bool, tile: Tile) -> int:
        return min(16, 1 << (self._rows_per_phase - 1).bit_length())

    def column_tiles(self, tile: Tile) -> int:
        span = self.span(False, tile)
        passes, laps = ceil_div(self.layout.codes_per_word, self._slots), ceil_div(self._rows_per_phase, span)
        return passes * laps * ceil_div(self.period, tile.block_n // self._slots // span)

    def constexprs(self, act_order: bool, tile: Tile) -> dict[str, Any]:
        return {**super().constexprs(act_order, tile), "GROUP_SIZE": 0, "N_ALIGN": 1}

    def _longest_run(self, act_order: bool) -> int:
        return 1  # its groups run along the outputs

    def _register_tiles(self, act_order: bool, gpu: GpuInfo) -> tuple[Tile, ...]:
        bits, slots = self.layout.bits, self._slots
        middle = {
            2: Tile(16, 64, 128, 2, 3, adjacent=slots),
            3: Tile(16, 64, 64, 1, 3, adjacent=slots, resident=8),
            4: Tile(16, 32, 128, 1, 3, adjacent=slots, resident=4),
        }
        tiles = (
            Tile(8, 128, 64, 2, 4, adjacent=slots, resident=4, shortest=512),
            middle[bits],
            Tile(64, 128, 64, 4, 2 if bits == 3 else 3, adjacent=slots),
        )
        # A scale and a zero for every weight fill the 99 KB of shared memory that consumer cards have.
        cramped = gpu.capability not in ((8, 0), (9, 0), (10, 0)) and self.span(False, DEQUANTIZE_TILE) == 1
        return tuple(tile._replace(stages=2) if cramped else tile for tile in tiles)


_TILINGS: dict[type[Layout], type[Tiling]] = {
    AwqLayout: AwqTiling,
    GptqLayout: GptqTiling,
    FloatZerosLayout: FloatZerosTiling,
    HqqLayout: HqqTiling,
}


def tiling_of(layout: Layout) -> Tiling:
    return _TILINGS[layout.reorders or type(layout)](layout)
