"""AWQ's GEMM layout. Its zero points are packed as its codes are."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from ....formats import AwqLayout, Layout
from ..language.gluon import gl, gluon_jit
from ..language.tile_ops import below, load_few, words_in
from .integers import IntegerTiling, decode, side_words
from .scales import float_pairs, group_of, load_scales, runs_from
from .tiles import Tile, preloaded_tile
from .tiling import GluonDecoding
from .values import float_bias, subtract_zeros
from .words.along_n import (
    NIBBLES_ALONG_N,
    gemv_along_n,
    nibble_pairs,
    pairs_along_n,
    shift_of,
    staged_along_n,
    unit_along_n,
)
from .words.preloaded import PRELOADED_ALONG_N


@triton.jit
def unpack(
    qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, w3: tl.tensor, w4: tl.tensor, w5: tl.tensor,
    tile: tl.tensor, start: tl.tensor, N: tl.tensor, K: tl.tensor, groups: tl.tensor, period: tl.tensor,
    META: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    WORDS: tl.constexpr = META.value.BLOCK_N // 8
    codes = pairs_along_n(qweight, tile, start, N, K, META)
    run, live = runs_from(start, K, META)
    group, stride = group_of(run, META.value.GROUP_SIZE), words_in(N, META.value.N_ALIGN, 4)
    word = tile * WORDS + tl.arange(0, WORDS)[None, :]
    mask = live[:, None] & below(word, stride, META.value.WHOLE_N)
    zero_words = load_few(zeros + group[:, None] * stride + word, mask, META.value.THREADS)
    zero, unit = nibble_pairs(tl.trans(zero_words), META)
    scale = load_scales(scales, group, live, tile, N, META)
    return subtract_zeros(codes, zero, unit, 4, META.value.DTYPE), scale


@triton.jit
def zero_points(
    zeros: tl.tensor, group: tl.tensor, column: tl.tensor, live: tl.tensor, N: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    words = tl.load(zeros + group * words_in(N, META.value.N_ALIGN, 4) + column // 8, mask=live)
    return words >> shift_of(column % 8) & 15


@gluon_jit
def read_group(words: gl.tuple, tile: gl.tuple, column: gl.tensor, k: gl.tensor, META: gl.constexpr) -> gl.tuple:
    scale_words, zero_words = words
    _qweight, scales = tile.weight[:2]
    unit = unit_along_n(META)
    zero = (zero_words >> shift_of(column % 8) & 15) * unit + float_bias(unit, META.DTYPE)
    return float_pairs(scale_words, column, scales.dtype.element_ty, META.DTYPE), zero, unit


@triton.jit
def zero_of(bits: tl.tensor, column: tl.tensor, zeros: tl.tensor, META: tl.constexpr) -> tl.tensor:
    return (bits >> shift_of(column % 8) & 15).to(tl.float32)


class AwqTiling(IntegerTiling):
    preloaded, zero_of = PRELOADED_ALONG_N, zero_of
    unpack, gemv, staged = unpack, gemv_along_n, staged_along_n
    pipelined = GluonDecoding(NIBBLES_ALONG_N, 2, side_words, read_group, decode)
    most_plain_rows = most_plain_grouped_rows = 16
    narrow_adjacent = 8

    @classmethod
    def examples(cls) -> list[tuple[Layout, bool]]:
        return [(AwqLayout(4, 4096, 4096, group_size), False) for group_size in (128, 32)]

    def constants(self) -> dict[str, Any]:
        return {**super().constants(), "zero_points": zero_points}

    def column_stride(self, tile: Tile) -> int:
        """In a wide tile a thread's share of a word is one half, which holds every other column."""
        return 2 if tile.adjacent > 1 and tile.warps >= 4 else 1

    def preloaded_tiles(self, dtypes: tuple[torch.dtype, ...]) -> tuple[Tile, ...]:
        is_readable = self.has_common_types(dtypes) and self.longest_run() >= 64 and self.layout.out_features % 16 == 0
        return (preloaded_tile(128, 64, warps=4),) if is_readable else ()

    def gemv_tiles(self) -> tuple[Tile, ...]:
        # Triton 3.2 would take 96, which leaves room for five programs instead of seven.
        return tuple(tile._replace(registers=72) for tile in super().gemv_tiles())
