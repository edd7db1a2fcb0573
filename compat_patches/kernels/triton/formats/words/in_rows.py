"""Each column's codes lie in one piece, as a row of `nn.Linear`'s weight does: the codes are [N, K * BITS / 32] words.

A thread decodes whole words, eight inputs at a time. The format adds these to META, and they serve every loop:

pairs_of(low, high, DTYPE, META)
    The four pairs of values of eight inputs. At 4 bits `low` holds them all.
scale_pointers(w1, w3, column, k, K, META)
    Where this column's scale for input k is, and a float32 that goes with it. Each run of SCALE_RUN inputs has one.
scale_of(bits, second, w2, w4, DTYPE, META)
    The float32 scale, from what was read there.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ...language.fragments import load_bits
from ...language.gluon import PAIRS, gl, gluon_jit
from ...language.half2 import in_both_halves, multiply, pick_bytes, widened
from ...language.tile_ops import below, even_and_odd_columns, repeat_columns, words_in
from ..tiling import GluonDecoding, GluonWords


@triton.jit
def load_scale_bits(
    w1: tl.tensor, w3: tl.tensor, column: tl.tensor, k: tl.tensor, K: tl.tensor, INPUTS: tl.constexpr,
    META: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What `scale_of` needs for the INPUTS from k on. Scales that are bytes may lie several to a load."""
    COUNT: tl.constexpr = INPUTS // META.value.SCALE_RUN if INPUTS > META.value.SCALE_RUN else 1
    first, second = META.value.scale_pointers(w1, w3, column, k, K, META)
    bits = load_bits(first, META.value.SCALE_BITS * COUNT)
    return bits, load_bits(second, 32) if META.value.SCALE_WORDS == 2 else bits


@triton.jit
def interleaved(p0: tl.tensor, p1: tl.tensor, p2: tl.tensor, p3: tl.tensor) -> tl.tensor:
    """With two more axes of 2, which list them in this order."""
    return tl.join(tl.join(p0, p2), tl.join(p1, p3))


@triton.jit
def unpack_rows(
    codes: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor, w4: tl.tensor, w5: tl.tensor, tile: tl.tensor,
    start: tl.tensor, N: tl.tensor, K: tl.tensor, groups: tl.tensor, period: tl.tensor, META: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    BITS: tl.constexpr = META.value.BITS
    BLOCK_K: tl.constexpr = META.value.BLOCK_K
    column = tl.minimum(tile * META.value.BLOCK_N + tl.arange(0, META.value.BLOCK_N), N - 1)[:, None]
    word = start // BLOCK_K * (BLOCK_K * BITS // 32) + tl.arange(0, BLOCK_K * BITS // 32)[None, :]
    stride = words_in(K, META.value.K_ALIGN, BITS)
    pointers = codes.to(tl.pointer_type(tl.int32)) + column * stride + word
    low = tl.load(pointers, mask=below(word, stride, META.value.WHOLE_K), other=0)
    if BITS == 8:
        low, high = even_and_odd_columns(low)
    else:
        high = low
    p0, p1, p2, p3 = META.value.pairs_of(low, high, META.value.DTYPE, META)

    run = tl.minimum(start + tl.arange(0, BLOCK_K // META.value.SPAN) * META.value.SPAN, K - 1)[None, :]
    bits, second = load_scale_bits(w1, w3, column, run, K, 1, META)
    scale = META.value.scale_of(bits, second, w2, w4, META.value.DTYPE, META)
    return tl.reshape(interleaved(p0, p1, p2, p3), (META.value.BLOCK_N, BLOCK_K // 2)), scale


@triton.jit
def gemv_in_rows(
    x: tl.tensor, codes: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor, w4: tl.tensor, w5: tl.tensor,
    tile: tl.tensor, first: tl.tensor, last: tl.tensor, N: tl.tensor, K: tl.tensor, groups: tl.tensor,
    META: tl.constexpr,
) -> tl.tensor:
    PAIRS_EACH: tl.constexpr = META.value.BLOCK_K // 2
    total = tl.zeros((META.value.BLOCK_N, PAIRS_EACH), tl.float32)
    for step in range(first, last):
        start = step * META.value.BLOCK_K
        values, scale = unpack_rows(codes, w1, w2, w3, w4, w5, tile, start, N, K, groups, 1, META)
        pair = step * PAIRS_EACH + tl.arange(0, PAIRS_EACH)[None, :]
        given = tl.load(x.to(tl.pointer_type(tl.int32)) + pair, mask=pair < K // 2, other=0)
        even = widened(values, tl.float16) * widened(given, x.dtype.element_ty)
        odd = widened(values >> 16, tl.float16) * widened(given >> 16, x.dtype.element_ty)
        total += (even + odd) * repeat_columns(scale, PAIRS_EACH // scale.shape[1])
    return tl.sum(total, 1)


@gluon_jit
def own_pairs(words: gl.tensor, META: gl.constexpr) -> gl.tensor:
    """Of each eight inputs, lane t of four needs the pair t. It gathers its pairs from four words into one."""
    WORDS: gl.constexpr = words.shape[2]
    even, odd = gl.split(words.broadcast_to(64, 4, WORDS).reshape(64, 4, WORDS // 2, 2))
    lane = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(2, even.type.layout)))[None, :, None]
    halves = pick_bytes(even, odd, 0x40 + lane * 0x11 if META.BITS == 4 else 0x10 + lane * 0x22)
    first, second = gl.split(halves.reshape(64, 4, WORDS // 4, 2))
    return pick_bytes(first, second, 0x5410)


@gluon_jit
def read_pairs(
    block: gl.shared_memory_descriptor, START: gl.constexpr, INPUTS: gl.constexpr, SIDE: gl.constexpr,
    META: gl.constexpr,
) -> gl.tensor:
    """These are pairs of values already."""
    WORDS: gl.constexpr = INPUTS * META.BITS // 32
    LANES: gl.constexpr = gl.BlockedLayout([2, 1, WORDS], [8, 4, 1], [4, 1, 1], [2, 1, 0])  # four read the same words
    words = block.slice(SIDE * 64, 64).slice(START * META.BITS // 32, WORDS, dim=1).load(gl.SliceLayout(1, LANES))
    low = own_pairs(words[:, None, :], META)
    if META.BITS == 8:
        low, high = gl.split(low.reshape(64, 4, INPUTS // 32, 2))
    else:
        high = low
    p0, p1, p2, p3 = META.pairs_of(low, high, META.DTYPE, META)
    pairs = gl.join(gl.join(p0, p2), gl.join(p1, p3)).reshape(64, 4, INPUTS // 8).permute(2, 0, 1)
    return gl.convert_layout(pairs, PAIRS, assert_trivial=True)


@gluon_jit
def side_words(
    weight: gl.tuple, column: gl.tensor, k: gl.tensor, N: gl.tensor, K: gl.tensor, META: gl.constexpr
) -> gl.tuple:
    """A copy takes the whole word in which a scale lies."""
    first, second = META.scale_pointers(weight[1], weight[3 % META.OPERANDS], column, k, K, META)
    if META.SCALE_BITS < 32:
        first = first.to(gl.int64) & -4
    return first.to(gl.pointer_type(gl.int32)), second.to(gl.pointer_type(gl.int32))


@gluon_jit
def read_group(words: gl.tuple, tile: gl.tuple, column: gl.tensor, k: gl.tensor, META: gl.constexpr) -> gl.tensor:
    """The scale as a pair, or else the bytes of the run's scales."""
    bits, weight = words[0], tile.weight
    if META.SCALE_BITS * max(META.SPAN // META.SCALE_RUN, 1) < 32:
        first, _ = META.scale_pointers(weight[1], weight[3 % META.OPERANDS], tile.left + column, k, tile.K, META)
        bits >>= (first.to(gl.int64).to(gl.int32) & 3) * 8
    if META.SPAN <= META.SCALE_RUN:
        w2, w4 = weight[2 % META.OPERANDS], weight[4 % META.OPERANDS]
        bits = in_both_halves(META.scale_of(bits, words[META.SCALE_WORDS - 1], w2, w4, META.DTYPE, META), META.DTYPE)
    return bits


@gluon_jit
def decode(values: gl.tensor, scale: gl.tensor, START: gl.constexpr, META: gl.constexpr) -> gl.tensor:
    if META.SPAN > META.SCALE_RUN:
        eight = gl.arange(0, values.shape[0], gl.SliceLayout(1, gl.SliceLayout(2, PAIRS)))[:, None, None]
        bits = scale >> (START % META.SPAN + 8 * eight) // META.SCALE_RUN * 8
        scale = in_both_halves(META.scale_of(bits, bits, bits, bits, META.DTYPE, META), META.DTYPE)
    if META.SCALES_RUNS:
        values = multiply(values, scale, scale, META.DTYPE)
    return values


def decoding_of(bits: int, scale_words: int) -> GluonDecoding:
    words = GluonWords(torch.int32, lambda k, n: (n, k * bits // 32), k_axis=1, is_swizzled=True, read_pairs=read_pairs)
    return GluonDecoding(words, scale_words, side_words, read_group, decode)
