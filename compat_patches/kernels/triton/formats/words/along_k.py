"""Each column's codes are a stream of bits along K, as in GPTQ: `qweight` is [K * BITS / 32, N].

`gemv` and `staged` are for integer codes with scales as in scales.py. The format adds to META how it finds its zeros:

    zero_points(zeros, group, column, live, N, META)
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ...language.gluon import PAIRS, gl, gluon_jit
from ...language.half2 import pick_bytes
from ...language.tile_ops import below, load_few, repeat_columns
from ..scales import group_of
from ..tiling import GluonWords
from ..values import BACK, UP, as_subnormal
from .staged import staged_sums

RUN = tl.constexpr(32)  # neighbouring inputs that `gemv` takes from one group


@triton.jit
def load_words(
    streams: tl.tensor, live: tl.tensor, word: tl.tensor, step: tl.tensor, length: tl.tensor, WHOLE: tl.constexpr,
    THREADS: tl.constexpr,
) -> tl.tensor:
    mask = live[:, None] & below(word, length, WHOLE)[None, :]
    return load_few(streams[:, None] + word[None, :] * step, mask, THREADS)


@triton.jit
def load_fields(
    streams: tl.tensor, live: tl.tensor, first: tl.tensor, step: tl.tensor, length: tl.tensor,
    WHOLE: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr, THREADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """COUNT fields of WIDTH bits from each stream, from word `first`: a word, and where in it each starts."""
    position = tl.arange(0, COUNT)[None, :] * WIDTH
    if 32 % WIDTH == 0:
        words = load_words(streams, live, first + tl.arange(0, COUNT * WIDTH // 32), step, length, WHOLE, THREADS)
        words = repeat_columns(words, 32 // WIDTH)
        shift = position % 32
    else:  # three-bit fields straddle words and line up again after three
        word = first + 3 * tl.arange(0, COUNT * WIDTH // 96)
        a = repeat_columns(load_words(streams, live, word, step, length, WHOLE, 0), 96 // WIDTH)
        b = repeat_columns(load_words(streams, live, word + 1, step, length, WHOLE, 0), 96 // WIDTH)
        c = repeat_columns(load_words(streams, live, word + 2, step, length, WHOLE, 0), 96 // WIDTH)
        # Not `position % 96`: Triton 3.8 and later compute that in pairs of 16 bits, which ptxas adds up wrongly.
        position = tl.arange(0, COUNT)[None, :] % (96 // WIDTH) * WIDTH
        low = tl.where(position < 32, a, tl.where(position < 64, b, c))
        # The four bytes from the one in which the field starts, which may run on into the next word.
        words = pick_bytes(low, tl.where(position < 32, b, c), 0x3210 + position % 32 // 8 * 0x1111)
        shift = position % 8
    return words, shift


@triton.jit
def pairs_along_k(
    qweight: tl.tensor, tile: tl.tensor, start: tl.tensor, N: tl.tensor, K: tl.tensor, META: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's pairs of codes, and their `unit`."""
    BITS: tl.constexpr = META.value.BITS
    column = tile * META.value.BLOCK_N + tl.arange(0, META.value.BLOCK_N)
    words, shift = load_fields(
        qweight + column, below(column, N, META.value.WHOLE_N), start // 32 * BITS, N, K // 32 * BITS,
        META.value.WHOLE_K, META.value.BLOCK_K // 2, 2 * BITS, 0,
    )
    # `words` has the codes of k and k + 1 side by side, from bit `shift`. Each must go to its own half of a pair.
    # At 4 bits the two are one byte, BA:  shiftless BA BA | BA BA, where the low half uses A and the high half B;
    #                                      otherwise 00 00 | 00 BA, times 0x1001, gives 00 0B | A0 BA.
    SHIFTLESS: tl.constexpr = BITS == 4 and (META.value.DTYPE == tl.float16 and META.value.SPAN > 1)
    if BITS == 8:  # each half gets its byte twice
        codes = pick_bytes(words, words, 0x1100 + shift // 8 * 0x1111)
    elif SHIFTLESS:  # both halves get the same byte, and each uses one nibble of it
        codes = pick_bytes(words, words, shift // 8 * 0x1111)
    elif BITS == 4:  # here and below, the product copies the second code to bit 16
        codes = pick_bytes(words, tl.zeros_like(words), 0x4440 + shift // 8) * 0x1001
    else:
        codes = (words >> shift & 4**BITS - 1) * (1 + 2 ** (16 - BITS))
    return codes, tl.full((), 0x00100001 if SHIFTLESS else 0x00010001, tl.int32)


@triton.jit
def add_field(
    products: tl.tensor, inputs: tl.tensor, words: tl.tensor, x: tl.tensor, START: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Adds x times what the words hold of the code that starts at their bit START. At 3 bits, that may be a part."""
    if START + BITS > 0 and START < 32:
        LOW: tl.constexpr = START if START > 0 else 0
        HIGH: tl.constexpr = START + BITS if START + BITS < 32 else 32
        DROP: tl.constexpr = 0 if HIGH <= 24 else 8
        field = as_subnormal(words >> DROP, (1 << HIGH - DROP) - (1 << LOW - DROP))
        given = tl.load(x).to(tl.float32)
        products += field * (given * (UP * 2.0 ** (DROP - START)))
        if START >= 0:
            inputs += given
    return products, inputs


@triton.jit
def gemv_along_k(
    x: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, w3: tl.tensor, w4: tl.tensor, w5: tl.tensor,
    tile: tl.tensor, first: tl.tensor, last: tl.tensor, N: tl.tensor, K: tl.tensor, groups: tl.tensor,
    META: tl.constexpr,
) -> tl.tensor:
    """sums[n] = sum over runs of  scale[run, n] * (sum of x[k] * code[k, n]  -  zero[run, n] * sum of x[k])

    Tiles are [runs, columns]. A thread takes a few columns of one run, so nothing passes between threads until the end.
    """
    BITS: tl.constexpr = META.value.BITS
    BLOCK_K: tl.constexpr = META.value.BLOCK_K
    column = tile * META.value.BLOCK_N + tl.arange(0, META.value.BLOCK_N)[None, :]
    live = below(column, N, META.value.WHOLE_N)
    total = tl.zeros((BLOCK_K // RUN, META.value.BLOCK_N), tl.float32)
    for step in range(first, last):
        start = step * BLOCK_K + tl.arange(0, BLOCK_K // RUN)[:, None] * RUN
        k, products = tl.minimum(start, K - RUN), tl.zeros_like(total)
        inputs = tl.zeros(start.shape, tl.float32)
        for j in tl.static_range(BITS):  # a run's codes fill BITS words of each column
            words = tl.load(qweight + (k // RUN * BITS + j) * N + column, mask=live)
            for i in tl.static_range(RUN):
                products, inputs = add_field(products, inputs, words, x + k + i, i * BITS - 32 * j, BITS)
        group = group_of(k, META.value.GROUP_SIZE)
        zero = META.value.zero_points(zeros, group, column, live, N, META)
        scale = tl.load(scales + group * N + column, mask=live).to(tl.float32)
        total += tl.where(start < K, (products * BACK - zero.to(tl.float32) * inputs) * scale, 0.0)
    return tl.sum(total, 0)


@triton.jit
def staged_along_k(
    x_rows: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, w3: tl.tensor, w4: tl.tensor,
    w5: tl.tensor, tile: tl.tensor, first: tl.tensor, last: tl.tensor, N: tl.tensor, META: tl.constexpr,
) -> tl.tensor:
    BLOCK_N: tl.constexpr = META.value.BLOCK_N
    column, across = tl.arange(0, BLOCK_N)[None, :] + tile * BLOCK_N, tile * BLOCK_N + tl.arange(0, BLOCK_N)
    down, shift = tl.arange(0, META.value.BLOCK_K // 8), tl.arange(0, 8)[:, None, None] * 4
    return staged_sums(x_rows, qweight, scales, zeros, column, across, down, N, shift, first, last, N, META)


@gluon_jit
def unit_along_k(META: gl.constexpr) -> gl.tensor:
    return gl.full((1, 64, 1), 0x00100001 if META.DTYPE == gl.float16 else 0x00010001, gl.int32, PAIRS)


@gluon_jit
def read_nibbles(
    block: gl.shared_memory_descriptor, START: gl.constexpr, INPUTS: gl.constexpr, SIDE: gl.constexpr,
    META: gl.constexpr,
) -> gl.tensor:
    """Four threads read each word, and take a byte as in `pairs_along_k`."""
    words = block.slice(START // 8, INPUTS // 8).slice(SIDE * 64, 64, dim=1)
    byte = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, PAIRS)))[None, None, :]
    words, byte = gl.broadcast(words.load(gl.SliceLayout(2, PAIRS))[:, :, None], byte)
    if META.DTYPE == gl.float16:
        pairs = pick_bytes(words, words, byte * 0x1111)
    else:
        pairs = pick_bytes(words, words * 0, 0x4440 + byte) * 0x1001
    return pairs


NIBBLES_ALONG_K = GluonWords(torch.int32, lambda k, n: (k // 8, n), 0, is_swizzled=False, read_pairs=read_nibbles)
