"""mixtral-offloading's HQQ layout, whose groups run along the outputs.

A word holds neighbouring columns of one k, and column n takes the scales of group n % groups. A tile of neighbouring
columns would thus read 4 bytes of scale and zero for each weight. But rows of `qweight` that lie `period` apart belong
to the same groups, so a tile takes such rows instead, and reads their scales once:

    row of qweight = phase + period * (lap * SPAN + i),  for i < SPAN

phase  a row's number modulo the period. A tile has PHASES of them.
lap    which SPAN rows of a phase the tile takes, where the phase has more.
slot   a field of a word. A tile takes SLOTS from each; a 3-bit word has ten, so PASSES = 3 tiles share it.

The BLOCK_N columns of a tile are ordered [PHASES, SPAN, SLOTS].
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats import HqqLayout, Layout
from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..language.half2 import from_floats, pick_bytes, subtract
from ..language.tile_ops import below, even_and_odd_columns, repeat_columns, repeat_rows, words_in
from ..runtime.trial import Trial
from .tiles import Tile
from .tiling import Tiling
from .values import subtract_zeros


@triton.jit
def locate_tile(
    tile: tl.tensor, N: tl.tensor, period: tl.tensor, META: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's phases, its rows of `qweight` (-1 for none), and the first of its slots in a word."""
    SPAN: tl.constexpr = META.value.SPAN
    PASSES: tl.constexpr = META.value.PASSES
    PHASES: tl.constexpr = META.value.BLOCK_N // META.value.SLOTS // SPAN
    rows = tl.cdiv(N, META.value.PER_WORD)
    laps = tl.cdiv(tl.cdiv(rows, period), SPAN)
    phase = tile // PASSES // laps * PHASES + tl.arange(0, PHASES)
    row = phase[:, None] + period * (tile // PASSES % laps * SPAN + tl.arange(0, SPAN))[None, :]
    row = tl.where((phase[:, None] < period) & (row < rows), row, -1)
    return phase, tl.reshape(row, (PHASES * SPAN,)), tile % PASSES * META.value.SLOTS


@triton.jit
def columns(tile: tl.tensor, N: tl.tensor, period: tl.tensor, META: tl.constexpr) -> tl.tensor:
    PER_WORD: tl.constexpr = META.value.PER_WORD
    _, row, first_slot = locate_tile(tile, N, period, META)
    place = PER_WORD - 1 - first_slot - tl.arange(0, META.value.SLOTS)  # the first column is the highest slot
    column = tl.where((row[:, None] >= 0) & (place[None, :] >= 0), row[:, None] * PER_WORD + place[None, :], N)
    return tl.reshape(column, (META.value.BLOCK_N,))


@triton.jit
def share_across_span(values: tl.tensor, SLOTS: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    PHASES: tl.constexpr = values.shape[0] // SLOTS
    BLOCK_K: tl.constexpr = values.shape[1]
    by_phase = tl.reshape(values, (PHASES, SLOTS, BLOCK_K))
    shared = tl.broadcast_to(by_phase[:, None, :, :], (PHASES, SPAN, SLOTS, BLOCK_K))
    return tl.reshape(shared, (PHASES * SPAN * SLOTS, BLOCK_K))


@triton.jit
def unpack(
    qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, w3: tl.tensor, w4: tl.tensor, w5: tl.tensor,
    tile: tl.tensor, start: tl.tensor, N: tl.tensor, K: tl.tensor, groups: tl.tensor, period: tl.tensor,
    META: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    BITS: tl.constexpr = META.value.BITS
    SLOTS: tl.constexpr = META.value.SLOTS
    BLOCK_N: tl.constexpr = META.value.BLOCK_N
    BLOCK_K: tl.constexpr = META.value.BLOCK_K
    phase, row, first_slot = locate_tile(tile, N, period, META)
    row = tl.maximum(row, 0)[:, None]
    k = start + tl.arange(0, BLOCK_K)[None, :]
    live = below(k, K, META.value.WHOLE_K)
    if BITS == 3:
        even, odd = even_and_odd_columns(tl.load(qweight + row * K + k, mask=live, other=0) >> 3 * first_slot)
        words = pick_bytes(even, odd, 0x5410)
    else:
        stride, step = words_in(K, META.value.K_ALIGN, 8), start // BLOCK_K * (BLOCK_K // 4)
        pointers = qweight.to(tl.pointer_type(tl.int32)) + row * stride
        if META.value.THREADS > 0:  # a deep tile is staged in strips of 32 bytes, which spreads its rows over the banks
            STRIP: tl.constexpr = 8 if BLOCK_K > 64 else BLOCK_K // 4
            strip = tl.arange(0, BLOCK_K // 4 // STRIP)[:, None, None]
            word = step + strip * STRIP + tl.arange(0, STRIP)[None, None, :]
            words = tl.load(pointers[None, :, :] + word, mask=below(word, stride, META.value.WHOLE_K), other=0)
            words = tl.reshape(tl.permute(words, (1, 0, 2)), (row.shape[0], BLOCK_K // 4))
        else:  # Triton 3.1 aborts on a staged load with three dimensions
            word = step + tl.arange(0, BLOCK_K // 4)[None, :]
            words = tl.load(pointers + word, mask=below(word, stride, META.value.WHOLE_K), other=0)
        words = repeat_columns(words, 2)
        words = pick_bytes(words, words, 0x1100 + tl.arange(0, BLOCK_K // 2)[None, :] % 2 * 0x2222)
    codes = repeat_rows(words, SLOTS) >> (tl.arange(0, BLOCK_N) % SLOTS * BITS)[:, None]
    codes = subtract_zeros(codes, tl.zeros((BLOCK_N, 1), tl.int32), 0x00010001, BITS, tl.float16)

    place = tl.maximum(META.value.PER_WORD - 1 - first_slot - tl.arange(0, SLOTS), 0)
    group = tl.reshape((phase[:, None] * META.value.PER_WORD + place[None, :]) % groups, (BLOCK_N // META.value.SPAN,))
    offsets = group[:, None] * K + k
    zero = share_across_span(tl.load(zeros + offsets, mask=live, other=0.0), SLOTS, META.value.SPAN)
    scale = share_across_span(tl.load(scales + offsets, mask=live, other=0.0), SLOTS, META.value.SPAN)
    return subtract(codes, from_floats(zero.to(tl.float16), BLOCK_K // 2), tl.float16), scale


class HqqTiling(Tiling):
    layout: HqqLayout
    unpack, columns = unpack, columns

    def __init__(self, layout: HqqLayout, act_order: bool) -> None:
        super().__init__(layout, act_order)
        self.period = layout.groups // math.gcd(layout.groups, layout.codes_per_word)
        self._slots = min(layout.codes_per_word, 4)
        self._passes = ceil_div(layout.codes_per_word, self._slots)
        self._rows_per_phase = ceil_div(layout.word_rows, self.period)
        self._span = min(16, 1 << (self._rows_per_phase - 1).bit_length())

    @classmethod
    def examples(cls) -> list[tuple[Layout, bool]]:
        return [(HqqLayout(bits, 4096, 4096, group_size), False) for bits, group_size in ((4, 64), (3, 64), (3, 4))]

    def obstacle(self) -> str | None:
        return "the Triton kernels read HQQ's inputs four at a time" if self.layout.in_features % 4 else None

    def values_dtype(self, tile: Tile, dtype: torch.dtype) -> torch.dtype:
        return torch.float16  # for its fractional zeros

    def is_slow_to_unpack(self) -> bool:
        return True

    def longest_run(self) -> int:
        return 1

    def span(self, block_k: int) -> int:
        return self._span

    def column_tiles(self, tile: Tile) -> int:
        laps = ceil_div(self._rows_per_phase, self._span)
        return self._passes * laps * ceil_div(self.period, tile.block_n // self._slots // self._span)

    def constants(self) -> dict[str, Any]:
        own = {"PER_WORD": self.layout.codes_per_word, "SLOTS": self._slots, "PASSES": self._passes}
        return {**super().constants(), "GROUP_SIZE": 0, "N_ALIGN": 1, **own}

    def sample(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, trial: Trial) -> Tensor | None:
        if name == "zeros":
            return (trial.uniform(*shape) * (1 << self.layout.bits)).to(dtype)
        return super().sample(name, shape, dtype, trial)

    def register_tiles(self, gpu: GpuInfo) -> tuple[Tile, ...]:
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
        return tuple(self._fitted(tile._replace(unpacking=24), gpu) for tile in tiles)

    def _fitted(self, tile: Tile, gpu: GpuInfo) -> Tile:
        """With no more stages than a consumer card holds, and no more `resident` programs than fit."""
        word_bytes = 4 if self.layout.bits == 3 else 1
        for_each_input = tile.block_m * 2 + tile.block_n // self._slots * word_bytes + tile.block_n // self._span * 4
        stage = tile.block_k * for_each_input
        stages = tile.stages if (tile.stages - 1) * stage < gpu.shared_bytes(1) * 0.9 else 2
        fitting = [count for count in range(1, tile.resident + 1) if (stages - 1) * stage <= gpu.shared_bytes(count)]
        return tile._replace(stages=stages, resident=max(fitting, default=1))
