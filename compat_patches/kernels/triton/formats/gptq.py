"""GPTQ's layout. Its zero points are a stream of bits along N. With act-order, `g_idx` gives each input's group."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats import GptqLayout, Layout
from ..language.gluon import gl, gluon_jit
from ..language.half2 import mask_and_set, pair_up, pick_bytes
from ..language.tile_ops import below, repeat_columns, words_in
from ..runtime.trial import Trial
from .integers import IntegerTiling, decode, side_words
from .scales import float_pairs, group_of, load_scales, runs_from
from .tiles import Tile, preloaded_tile
from .tiling import GluonDecoding
from .values import float_bias, subtract_zeros
from .words.along_k import NIBBLES_ALONG_K, gemv_along_k, load_fields, pairs_along_k, staged_along_k, unit_along_k
from .words.preloaded import PRELOADED_ALONG_K


@triton.jit
def load_groups(g_idx: tl.tensor, live: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """The host checks the range when it can; the clamp keeps reads inside the tensors when it cannot."""
    group = tl.load(g_idx, mask=live, other=0).to(tl.int32).to(tl.uint32, bitcast=True)
    return tl.minimum(group, (groups - 1).to(tl.uint32)).to(tl.int32, bitcast=True)


@triton.jit
def groups_from(
    g_idx: tl.tensor, start: tl.tensor, K: tl.tensor, groups: tl.tensor, META: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The group of each of a tile's runs, and whether the run exists."""
    run, live = runs_from(start, K, META)
    if META.value.ACT_ORDER:
        group = load_groups(g_idx + run, live, groups)
    else:
        group = group_of(run, META.value.GROUP_SIZE)
    return group, live


@triton.jit
def load_zeros(
    zeros: tl.tensor, group: tl.tensor, live: tl.tensor, tile: tl.tensor, N: tl.tensor, unit: tl.tensor,
    META: tl.constexpr,
) -> tl.tensor:
    """A tile's zero points, as the pairs that `subtract_zeros` takes."""
    BITS: tl.constexpr = META.value.BITS
    stride = words_in(N, META.value.N_ALIGN, BITS)
    words, shift = load_fields(
        zeros + group * stride, live, tile * (META.value.BLOCK_N * BITS // 32), 1, stride, META.value.WHOLE_N,
        META.value.BLOCK_N, BITS, META.value.THREADS,
    )
    even, odd = pair_up(tl.trans(words), META.value.BLOCK_K // 2)
    shift = tl.trans(shift)
    # The sum wraps within its field: the packer stores a zero point of 0 as 0 - 1, which is all ones.
    if META.value.SPAN > 1:
        zero = ((even >> shift) + META.value.ZERO_OFFSET & 2**BITS - 1) * unit
    else:  # k and k + 1 have zeros of their own: join the 16 bits of each word that hold this column
        zero = pick_bytes(even, odd, 0x5410 + shift // 16 * 0x2222) >> shift % 16
        zero = (zero & unit * (2**BITS - 1)) + unit * META.value.ZERO_OFFSET
    return zero


@triton.jit
def unpack(
    qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, g_idx: tl.tensor, w4: tl.tensor, w5: tl.tensor,
    tile: tl.tensor, start: tl.tensor, N: tl.tensor, K: tl.tensor, groups: tl.tensor, period: tl.tensor,
    META: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    codes, unit = pairs_along_k(qweight, tile, start, N, K, META)
    group, live = groups_from(g_idx, start, K, groups, META)
    zero = load_zeros(zeros, group, live, tile, N, unit, META)
    scale = load_scales(scales, group, live, tile, N, META)
    return subtract_zeros(codes, zero, unit, META.value.BITS, META.value.DTYPE), scale


@triton.jit
def zero_points(
    zeros: tl.tensor, group: tl.tensor, column: tl.tensor, live: tl.tensor, N: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    BITS: tl.constexpr = META.value.BITS
    rows, word, shift = zeros + group * words_in(N, META.value.N_ALIGN, BITS), column * BITS // 32, column * BITS % 32
    stored = (tl.load(rows + word, mask=live).to(tl.uint32, bitcast=True) >> shift).to(tl.int32)
    if BITS == 3:
        stored |= tl.load(rows + word + 1, mask=live & (shift > 29), other=0) << (32 - shift) % 32
    return stored + META.value.ZERO_OFFSET & 2**BITS - 1


@triton.jit
def field_as_float(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """2**23 plus the lowest field: 0x4B000000 is the float 2**23, whose last mantissa bit is worth 1."""
    return mask_and_set(words, 2**BITS - 1, 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def act_order_gemv(
    x: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, g_idx: tl.tensor, w4: tl.tensor,
    w5: tl.tensor, tile: tl.tensor, first: tl.tensor, last: tl.tensor, N: tl.tensor, K: tl.tensor, groups: tl.tensor,
    META: tl.constexpr,
) -> tl.tensor:
    """sums[n] = sum over k of x[k] * (code[k, n] - zero[g_idx[k], n]) * scale[g_idx[k], n]

    Every k has its own row of scales and zeros, five times the bytes of its codes. `unpack` stages those from L2.
    This gives half a warp one row of `qweight`, so that they are whole lines in L1.
    """
    BITS: tl.constexpr = META.value.BITS
    FIELDS: tl.constexpr = 32 // BITS
    BLOCK_N: tl.constexpr = META.value.BLOCK_N
    DEPTH: tl.constexpr = META.value.BLOCK_K // FIELDS
    column, stride = tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], words_in(N, META.value.N_ALIGN, BITS)
    word = tile * (BLOCK_N // FIELDS) + tl.arange(0, BLOCK_N // FIELDS)[None, :]
    depth, end = first * DEPTH + tl.arange(0, DEPTH)[:, None], tl.minimum(last * META.value.BLOCK_K, K) // FIELDS

    total = tl.zeros((DEPTH, BLOCK_N), tl.float32)
    following = tl.load(qweight + depth * N + column, mask=(column < N) & (depth < end), other=0)
    for _ in range(first, last):
        words, k, live = following, depth * FIELDS, below(depth, end, META.value.WHOLE_K)
        depth += DEPTH
        following = tl.load(qweight + depth * N + column, mask=(column < N) & (depth < end), other=0)
        for i in tl.static_range(FIELDS):
            group = load_groups(g_idx + k + i, live, groups)
            given = tl.load(x + k + i, mask=live, other=0.0).to(tl.float32)
            scale = tl.load(scales + group * N + column, mask=column < N).to(tl.float32)
            zero = repeat_columns(tl.load(zeros + group * stride + word, mask=word < stride), FIELDS)
            zero = (zero >> tl.arange(0, BLOCK_N)[None, :] % FIELDS * BITS) + META.value.ZERO_OFFSET
            total += (field_as_float(words >> i * BITS, BITS) - field_as_float(zero, BITS)) * scale * given
    return tl.sum(total, 0)


@gluon_jit
def read_group(words: gl.tuple, tile: gl.tuple, column: gl.tensor, k: gl.tensor, META: gl.constexpr) -> gl.tuple:
    scale_words, zero_words = words
    _qweight, scales = tile.weight[:2]
    unit = unit_along_k(META)
    zero = ((zero_words >> column % 8 * 4) + META.ZERO_OFFSET & 15) * unit + float_bias(unit, META.DTYPE)
    return float_pairs(scale_words, column, scales.dtype.element_ty, META.DTYPE), zero, unit


@triton.jit
def zero_of(bits: tl.tensor, column: tl.tensor, zeros: tl.tensor, META: tl.constexpr) -> tl.tensor:
    return ((bits >> column % 8 * 4) + META.value.ZERO_OFFSET & 15).to(tl.float32)


class StreamTiling(IntegerTiling):
    """For the formats that have GPTQ's codes."""

    gemv, preloaded = gemv_along_k, PRELOADED_ALONG_K

    def preloaded_tiles(self, dtypes: tuple[torch.dtype, ...]) -> tuple[Tile, ...]:
        return tuple(preloaded_tile(32, 256, warps) for warps in (1, 2, 4, 8)) if self.has_common_types(dtypes) else ()

    def padded_layout(self) -> Layout:
        """The kernels read whole runs of 32 inputs and outputs."""
        k, n = self.layout.shape
        return replace(self.layout, in_features=k + -k % 32, out_features=n + -n % 32)

    def sample(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, trial: Trial) -> Tensor | None:
        if name == "g_idx":
            return trial.permutation(shape[0], dtype) // self.layout.group_size if self.act_order else None
        return super().sample(name, shape, dtype, trial)


class GptqTiling(StreamTiling):
    layout: GptqLayout
    unpack, staged, zero_of = unpack, staged_along_k, zero_of
    pipelined = GluonDecoding(NIBBLES_ALONG_K, 2, side_words, read_group, decode)

    @classmethod
    def examples(cls) -> list[tuple[Layout, bool]]:
        kinds = ((4, 128, False), (2, 128, False), (3, 32, False), (8, 16, False), (8, 128, True))
        return [(GptqLayout(bits, 4096, 4096, group_size, 1), act_order) for bits, group_size, act_order in kinds]

    def constants(self) -> dict[str, Any]:
        own = {"gemv": act_order_gemv} if self.act_order else {"zero_points": zero_points}
        return {**super().constants(), "ZERO_OFFSET": self.layout.zero_offset, **own}

    def gemv_tiles(self) -> tuple[Tile, ...]:
        if not self.act_order or self.layout.bits == 3:
            return super().gemv_tiles()
        # A thread takes one row of `qweight`, and the columns of one word of zeros.
        fields, warps = 32 // self.layout.bits, 8
        tile = Tile(1, 16 * fields, 2 * warps * fields, warps, stages=1, shortest=512, unpacking=39, loop="gemv")
        return (tile._replace(allows_pdl=False),)
