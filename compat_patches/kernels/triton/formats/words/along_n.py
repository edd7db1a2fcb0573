"""Each word holds eight columns of one k, as in AWQ: `qweight` is [K, N / 8].

Its low half has the columns 0 2 4 6, and its high half 1 3 5 7. `gemv` and `staged` are for integer codes with scales
as in scales.py, and with zero points in such words.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ...language.gluon import PAIRS, PLACES, gl, gluon_jit
from ...language.half2 import from_halves, pair_up, pick_bytes
from ...language.tile_ops import INTERPRETED, below, prefetch_lines, repeat_rows, words_in
from ..scales import group_of
from ..tiling import GluonWords
from ..values import BACK, UP, as_subnormal
from .along_k import RUN
from .staged import staged_sums


@triton.jit
def shift_of(column: tl.tensor) -> tl.tensor:
    """The bit at which the code of a word's column, from 0 to 7, starts."""
    return column % 2 * 16 + column // 2 * 4


@triton.jit
def nibble_pairs(words: tl.tensor, META: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From [a, b] words, the pairs of their 8a columns, and their `unit`."""
    column = tl.arange(0, words.shape[0] * 8)[:, None]
    nibble = column % 2 * 4 + column % 8 // 2
    even, odd = pair_up(repeat_rows(words, 8), META.value.BLOCK_K // 2)
    # The low half gets the byte of the even k that holds this column's nibble, and the high half that of the odd k.
    pairs = pick_bytes(even, odd, 0x4400 + nibble // 2 * 0x1111)
    unit = tl.full(column.shape, 0x00010001, tl.int32)  # bit 0 of each half
    if META.value.DTYPE == tl.float16:
        unit <<= nibble % 2 * 4
    else:
        pairs >>= nibble % 2 * 4
    return pairs, unit


@triton.jit
def pairs_along_n(
    qweight: tl.tensor, tile: tl.tensor, start: tl.tensor, N: tl.tensor, K: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    """A tile's pairs of codes. Their `unit` is that of `nibble_pairs`."""
    WORDS: tl.constexpr = META.value.BLOCK_N // 8
    BLOCK_K: tl.constexpr = META.value.BLOCK_K
    stride = words_in(N, META.value.N_ALIGN, 4)
    if META.value.STRIDE == 2:
        # Each thread holds half a word, and one transposing read of shared memory pairs up the k. Staging in strips
        # of 32 bytes halves its bank conflicts.
        half = tile * 2 * WORDS + tl.arange(0, WORDS // 8)[:, None, None] * 16 + tl.arange(0, 16)[None, None, :]
        k = start + tl.arange(0, BLOCK_K)[None, :, None]
        mask = below(half, 2 * stride, META.value.WHOLE_N) & below(k, K, META.value.WHOLE_K)
        halves = tl.load(qweight.to(tl.pointer_type(tl.int16)) + k * 2 * stride + half, mask=mask, other=0)
        pairs = from_halves(tl.reshape(tl.permute(halves, (0, 2, 1)), (2 * WORDS, BLOCK_K)))
        pairs = tl.broadcast_to(tl.reshape(pairs, (WORDS, 1, 2, BLOCK_K // 2)), (WORDS, 4, 2, BLOCK_K // 2))
        nibble = tl.arange(0, 8 * WORDS)[:, None] // 2 % 4
        shift = nibble // 2 * 8 if META.value.DTYPE == tl.float16 else nibble * 4
        pairs = tl.reshape(pairs, (8 * WORDS, BLOCK_K // 2)) >> shift
    else:
        word, k = tile * WORDS + tl.arange(0, WORDS), tl.arange(0, BLOCK_K)
        if META.value.THREADS > 0:  # staging rows in the order 0 4 1 5 2 6 3 7 halves the bank conflicts
            k = k // 8 * 8 + k % 2 * 4 + k % 8 // 2
        k += start
        mask = below(word, stride, META.value.WHOLE_N)[:, None] & below(k, K, META.value.WHOLE_K)[None, :]
        words = tl.load(qweight + k[None, :] * stride + word[:, None], mask=mask, other=0)
        if META.value.THREADS > 0:
            words = tl.permute(tl.reshape(words, (WORDS, BLOCK_K // 8, 4, 2)), (0, 1, 3, 2))
            words = tl.reshape(words, (WORDS, BLOCK_K))
        pairs, _unit = nibble_pairs(words, META)
    return pairs


@triton.jit
def gemv_along_n(
    x: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, w3: tl.tensor, w4: tl.tensor, w5: tl.tensor,
    tile: tl.tensor, first: tl.tensor, last: tl.tensor, N: tl.tensor, K: tl.tensor, groups: tl.tensor,
    META: tl.constexpr,
) -> tl.tensor:
    """As `gemv_along_k`. Tiles are [runs, words, the 8 columns of a word]."""
    WORDS: tl.constexpr = META.value.BLOCK_N // 8
    BLOCK_K: tl.constexpr = META.value.BLOCK_K
    stride, place = words_in(N, META.value.N_ALIGN, 4), tl.arange(0, 8)[None, None, :]
    word = tile * WORDS + tl.arange(0, WORDS)[None, :, None]
    live, shift = below(word, stride, META.value.WHOLE_N), shift_of(place)
    drop = shift // 24 * 8  # the two highest codes must first move below bit 24
    total = tl.zeros((BLOCK_K // RUN, WORDS, 8), tl.float32)
    for step in range(first, last):
        if not INTERPRETED:  # a thread has only a few of its 32 loads in flight at once
            prefetch_lines(qweight + tile * WORDS + tl.minimum(step * BLOCK_K + tl.arange(0, BLOCK_K), K - 1) * stride)
        start = step * BLOCK_K + tl.arange(0, BLOCK_K // RUN)[:, None, None] * RUN
        k, products = tl.minimum(start, K - RUN), tl.zeros_like(total)
        inputs, source = tl.zeros(start.shape, tl.float32), qweight + k * stride + word
        for i in tl.static_range(RUN):
            words, given = tl.load(source + i * stride, mask=live), tl.load(x + k + i).to(tl.float32)
            products += as_subnormal(words >> drop, 15 << shift - drop) * (given * UP)
            inputs += given
        group = group_of(k, META.value.GROUP_SIZE)
        zero = (tl.load(zeros + group * stride + word, mask=live) >> shift & 15).to(tl.float32)
        centred = products * (BACK / (1 << shift - drop).to(tl.float32)) - zero * inputs
        scale = tl.load(scales + group * N + word * 8 + place, mask=live).to(tl.float32)
        total += tl.where(start < K, centred * scale, 0.0)
    return tl.reshape(tl.sum(total, 0), (META.value.BLOCK_N,))


@triton.jit
def staged_along_n(
    x_rows: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, w3: tl.tensor, w4: tl.tensor,
    w5: tl.tensor, tile: tl.tensor, first: tl.tensor, last: tl.tensor, N: tl.tensor, META: tl.constexpr,
) -> tl.tensor:
    """The tile has the first column of every word, then the second, and so on."""
    WORDS: tl.constexpr = META.value.BLOCK_N // 8
    stride, place = words_in(N, META.value.N_ALIGN, 4), tl.arange(0, META.value.BLOCK_N)[None, :]
    column = tile * META.value.BLOCK_N + place % WORDS * 8 + place // WORDS
    across, down = tile * WORDS + tl.arange(0, WORDS), tl.arange(0, META.value.BLOCK_K)
    shift = shift_of(tl.arange(0, 8)[:, None, None])
    total = staged_sums(x_rows, qweight, scales, zeros, column, across, down, stride, shift, first, last, N, META)
    return tl.reshape(tl.permute(tl.reshape(total, (8, WORDS, total.shape[1])), (1, 0, 2)), total.shape)


@gluon_jit
def column_of(place: gl.tensor) -> gl.tensor:
    """A thread has two neighbouring places, which are the two nibbles of one byte."""
    side, byte, word, half, nibble = place // 64, place // 32 % 2, place // 4 % 8, place // 2 % 2, place % 2
    return side * 64 + word * 8 + byte * 4 + nibble * 2 + half


@gluon_jit
def in_column_order(values: gl.tensor) -> gl.tensor:
    return values.reshape(values.shape[0], 2, 8, 2, 2).permute(0, 2, 1, 4, 3).reshape(values.shape[0], 64)


@gluon_jit
def unit_along_n(META: gl.constexpr) -> gl.tensor:
    place = gl.arange(0, 64, PLACES)[None, :, None]
    unit = gl.full_like(place, 0x00010001)
    if META.DTYPE == gl.float16:
        unit <<= place % 2 * 4
    return unit


@gluon_jit
def read_halves(
    block: gl.shared_memory_descriptor, START: gl.constexpr, INPUTS: gl.constexpr, SIDE: gl.constexpr,
    META: gl.constexpr,
) -> gl.tensor:
    """`block` is [inputs, halves of words]. A transposing read gives a thread the same half for k and for k + 1."""
    EIGHTS: gl.constexpr = INPUTS // 8
    BYTES: gl.constexpr = gl.BlockedLayout([2, 1, 1], [4, 1, 8], [1, 2, 2], [0, 2, 1])  # two warps read the same halves
    halves = block.slice(START, INPUTS).slice(SIDE * 16, 16, dim=1).load(gl.SliceLayout(1, BYTES))[:, None, :]
    even, odd = gl.split(halves.broadcast_to(INPUTS, 2, 16).reshape(EIGHTS, 4, 2, 32).permute(0, 3, 1, 2))
    pairs = gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [even, odd], gl.int32, True, 1)
    pairs >>= gl.arange(0, 32, gl.SliceLayout(0, gl.SliceLayout(2, pairs.type.layout)))[None, :, None] // 16 * 8
    pairs = gl.join(pairs, pairs if META.DTYPE == gl.float16 else pairs >> 4)
    return gl.convert_layout(pairs.permute(0, 1, 3, 2).reshape(EIGHTS, 64, 4), PAIRS, assert_trivial=True)


NIBBLES_ALONG_N = GluonWords(torch.int16, lambda k, n: (k, n // 4), 0, True, read_halves, column_of, in_column_order)
