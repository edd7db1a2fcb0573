"""One row times a tile of the weight, without tensor cores. It serves cards and releases that cannot feed them.

    sums[n] = sum over runs of  scale[run, n] * (sum of x[k] * code[k, n]  -  zero[run, n] * sum of x[k])

A run is 32 neighbouring inputs, which share a group. A thread takes a few columns of one run at a time, so nothing
passes between threads until the end. All arithmetic is in float32.

Converting an integer to a float is slow. But a word with all except one code masked off, read as a float, is already
the subnormal number  code * 2**(shift - 149),  where the code starts at bit `shift` and ends below bit 24. So a weight
costs one AND and one multiply-add. The inputs are scaled up to keep the products in range.
"""

import triton
import triton.language as tl

from ...formats.awq import awq_shift
from ...formats.gptq import packed_zeros
from ...formats.scales import group_of
from ...language.half2 import INTERPRETED
from ...language.tile_ops import below, prefetch_lines, words_in

RUN = tl.constexpr(32)
UP = tl.constexpr(2.0**90)  # for the inputs
BACK = tl.constexpr(2.0 ** (149 - 90))  # for the sums


@triton.jit
def as_subnormal(words: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (words & mask).to(tl.float32, bitcast=True)


@triton.jit
def prefetch_rows(column: tl.tensor, stride: tl.tensor, start: tl.tensor, K: tl.tensor, ROWS: tl.constexpr) -> None:
    """Asks for a line of each row to be brought into L2. A thread has only a few of its 32 loads in flight at once."""
    if not INTERPRETED:
        prefetch_lines(column + tl.minimum(start + tl.arange(0, ROWS), K - 1) * stride)


@triton.jit
def awq_sums(
    x: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, tile: tl.tensor, first: tl.tensor,
    last: tl.tensor, N: tl.tensor, K: tl.tensor, GROUP_SIZE: tl.constexpr, N_ALIGN: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Tiles are [runs, words, the 8 columns of a word]."""
    WORDS: tl.constexpr = BLOCK_N // 8
    stride, place = words_in(N, N_ALIGN, 4), tl.arange(0, 8)[None, None, :]
    word = tile * WORDS + tl.arange(0, WORDS)[None, :, None]
    live, shift = below(word, stride, N_ALIGN >= BLOCK_N), awq_shift(place)
    drop = shift // 24 * 8  # the two highest codes must first move below bit 24
    total = tl.zeros((BLOCK_K // RUN, WORDS, 8), tl.float32)
    for step in range(first, last):
        prefetch_rows(qweight + tile * WORDS, stride, step * BLOCK_K, K, BLOCK_K)
        start = step * BLOCK_K + tl.arange(0, BLOCK_K // RUN)[:, None, None] * RUN
        k, products = tl.minimum(start, K - RUN), tl.zeros_like(total)
        inputs, source = tl.zeros(start.shape, tl.float32), qweight + k * stride + word
        for i in tl.static_range(RUN):
            words, given = tl.load(source + i * stride, mask=live), tl.load(x + k + i).to(tl.float32)
            products += as_subnormal(words >> drop, 15 << shift - drop) * (given * UP)
            inputs += given
        group = group_of(k, GROUP_SIZE)
        zero = (tl.load(zeros + group * stride + word, mask=live) >> shift & 15).to(tl.float32)
        centred = products * (BACK / (1 << shift - drop).to(tl.float32)) - zero * inputs
        scale = tl.load(scales + group * N + word * 8 + place, mask=live).to(tl.float32)
        total += tl.where(start < K, centred * scale, 0.0)
    return tl.reshape(tl.sum(total, 0), (BLOCK_N,))


@triton.jit
def add_field(
    products: tl.tensor, inputs: tl.tensor, words: tl.tensor, x: tl.tensor, START: tl.constexpr, BITS: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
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
def gptq_sums(
    x: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, tile: tl.tensor, first: tl.tensor,
    last: tl.tensor, N: tl.tensor, K: tl.tensor, BITS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    ZERO_OFFSET: tl.constexpr, N_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    FLOAT_ZEROS: tl.constexpr,
) -> tl.tensor:
    """Tiles are [runs, columns]. A run's codes fill BITS words of each column."""
    column = tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    live = below(column, N, N_ALIGN >= BLOCK_N)
    total = tl.zeros((BLOCK_K // RUN, BLOCK_N), tl.float32)
    for step in range(first, last):
        start = step * BLOCK_K + tl.arange(0, BLOCK_K // RUN)[:, None] * RUN
        k, products = tl.minimum(start, K - RUN), tl.zeros_like(total)
        inputs = tl.zeros(start.shape, tl.float32)
        for j in tl.static_range(BITS):
            words = tl.load(qweight + (k // RUN * BITS + j) * N + column, mask=live)
            for i in tl.static_range(RUN):
                products, inputs = add_field(products, inputs, words, x + k + i, i * BITS - 32 * j, BITS)
        group = group_of(k, GROUP_SIZE)
        if FLOAT_ZEROS:
            zero = tl.load(zeros + group * N + column, mask=live)
        else:
            zero = packed_zeros(zeros + group * words_in(N, N_ALIGN, BITS), column, live, BITS, ZERO_OFFSET)
        scale = tl.load(scales + group * N + column, mask=live).to(tl.float32)
        total += tl.where(start < K, (products * BACK - zero.to(tl.float32) * inputs) * scale, 0.0)
    return tl.sum(total, 0)
