"""A few rows times codes that lie in rows (see in_rows.py), straight from memory to the tensor cores.

Triton's own loop would stage the words in shared memory, and give each of four threads a byte of every word. Here a
thread loads 16 bytes of a column, decodes them all, and loads the inputs that go with them (language/fragments.py).
The warps of a program share its columns and divide each step's inputs, so a tile is narrow and K is seldom split.
"""

import triton
import triton.language as tl

from ...language.fragments import load_four_words, mma, sum_over_warps
from ...language.half2 import in_both_halves, multiply
from ...language.hopper import pdl_launch_dependents
from ...language.tile_ops import quotient
from .in_rows import load_scale_bits


@triton.jit
def add_eight(
    x: tl.tensor, top: tl.tensor, top_high: tl.tensor, bottom: tl.tensor, bottom_high: tl.tensor, top_scale: tl.tensor,
    bottom_scale: tl.tensor, d0: tl.tensor, d1: tl.tensor, d2: tl.tensor, d3: tl.tensor, META: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds the products of eight inputs for each thread."""
    DTYPE: tl.constexpr = META.value.DTYPE
    x0, x1, x2, x3 = load_four_words(x, False)
    t0, t1, t2, t3 = META.value.pairs_of(top, top_high, DTYPE, META)
    b0, b1, b2, b3 = META.value.pairs_of(bottom, bottom_high, DTYPE, META)
    if not META.value.SCALES_SUMS:
        t, b = in_both_halves(top_scale, DTYPE), in_both_halves(bottom_scale, DTYPE)
        t0, t1 = multiply(t0, t, t, DTYPE), multiply(t1, t, t, DTYPE)
        t2, t3 = multiply(t2, t, t, DTYPE), multiply(t3, t, t, DTYPE)
        b0, b1 = multiply(b0, b, b, DTYPE), multiply(b1, b, b, DTYPE)
        b2, b3 = multiply(b2, b, b, DTYPE), multiply(b3, b, b, DTYPE)
    d0, d1, d2, d3 = mma(t0, t1, b0, b1, x0, x1, d0, d1, d2, d3, DTYPE, META.value.IS_TURING)
    d0, d1, d2, d3 = mma(t2, t3, b2, b3, x2, x3, d0, d1, d2, d3, DTYPE, META.value.IS_TURING)
    return d0, d1, d2, d3


@triton.jit
def load_column(
    codes: tl.tensor, w1: tl.tensor, w3: tl.tensor, column: tl.tensor, k: tl.tensor, K: tl.tensor, META: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A thread's four words from input k on, and the bits of their scales."""
    INPUTS: tl.constexpr = 128 // META.value.BITS
    quads = column * (K // INPUTS) + quotient(k, INPUTS)
    a, b, c, d = load_four_words(codes.to(tl.int64) + quads.to(tl.int64) * 16, True)
    bits, second = load_scale_bits(w1, w3, column, k, K, INPUTS, META)
    return a, b, c, d, bits, second


@triton.jit
def add_words(
    x: tl.tensor, live: tl.tensor, w2: tl.tensor, w4: tl.tensor, t0: tl.tensor, t1: tl.tensor, t2: tl.tensor,
    t3: tl.tensor, t_bits: tl.tensor, t_second: tl.tensor, b0: tl.tensor, b1: tl.tensor, b2: tl.tensor, b3: tl.tensor,
    b_bits: tl.tensor, b_second: tl.tensor, s0: tl.tensor, s1: tl.tensor, s2: tl.tensor, s3: tl.tensor,
    META: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds what `load_column` gave for the top and the bottom rows of a fragment.

    A thread that is not `live` is beyond the end of K. It reads the last inputs again, with a scale of 0.
    """
    DTYPE: tl.constexpr = META.value.DTYPE
    t = tl.where(live, META.value.scale_of(t_bits, t_second, w2, w4, DTYPE, META), 0.0)
    b = tl.where(live, META.value.scale_of(b_bits, b_second, w2, w4, DTYPE, META), 0.0)
    if META.value.SCALES_SUMS:
        d0 = tl.zeros_like(s0)
        d1, d2, d3 = d0, d0, d0
    else:
        d0, d1, d2, d3 = s0, s1, s2, s3
    if META.value.BITS == 8:
        d0, d1, d2, d3 = add_eight(x, t0, t1, b0, b1, t, b, d0, d1, d2, d3, META)
        d0, d1, d2, d3 = add_eight(x + 8, t2, t3, b2, b3, t, b, d0, d1, d2, d3, META)
    else:
        d0, d1, d2, d3 = add_eight(x, t0, t0, b0, b0, t, b, d0, d1, d2, d3, META)
        d0, d1, d2, d3 = add_eight(x + 8, t1, t1, b1, b1, t, b, d0, d1, d2, d3, META)
        if META.value.SCALE_RUN == 16:
            t = tl.where(live, META.value.scale_of(t_bits >> 8, t_second, w2, w4, DTYPE, META), 0.0)
            b = tl.where(live, META.value.scale_of(b_bits >> 8, b_second, w2, w4, DTYPE, META), 0.0)
        d0, d1, d2, d3 = add_eight(x + 16, t2, t2, b2, b2, t, b, d0, d1, d2, d3, META)
        d0, d1, d2, d3 = add_eight(x + 24, t3, t3, b3, b3, t, b, d0, d1, d2, d3, META)
    if META.value.SCALES_SUMS:
        d0, d1, d2, d3 = s0 + d0 * t, s1 + d1 * t, s2 + d2 * b, s3 + d3 * b
    return d0, d1, d2, d3


@triton.jit
def fragment_sums(
    x_rows: tl.tensor, codes: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor, w4: tl.tensor, w5: tl.tensor,
    tile: tl.tensor, first: tl.tensor, last: tl.tensor, N: tl.tensor, K: tl.tensor, META: tl.constexpr,
) -> tl.tensor:
    """A warp takes 64 bytes of each column in a step, and loads the next step's meanwhile."""
    INPUTS: tl.constexpr = 128 // META.value.BITS  # of a thread in a step
    WARPS: tl.constexpr = META.value.NUM_WARPS
    X_TILES: tl.constexpr = META.value.BLOCK_M // 8
    thread = tl.arange(0, 32 * WARPS)[None, None, :]
    x_rows = tl.broadcast_to(tl.reshape(x_rows, (X_TILES, 1, 8, 1)), (X_TILES, WARPS, 8, 4))
    x_rows = tl.reshape(x_rows, (X_TILES, 1, 32 * WARPS))
    top = tile * META.value.BLOCK_N + tl.arange(0, META.value.BLOCK_N // 16)[None, :, None] * 16 + thread // 4 % 8
    top, bottom = tl.minimum(top, N - 1), tl.minimum(top + 8, N - 1)

    own, end = (thread // 32 * 4 + thread % 4) * INPUTS, tl.maximum(tl.minimum(last * META.value.BLOCK_K, K), INPUTS)
    k = tl.minimum(first * META.value.BLOCK_K + own, end - INPUTS)
    t0, t1, t2, t3, t_bits, t_second = load_column(codes, w1, w3, top, k, K, META)
    b0, b1, b2, b3, b_bits, b_second = load_column(codes, w1, w3, bottom, k, K, META)
    s0 = tl.zeros((X_TILES, META.value.BLOCK_N // 16, 32 * WARPS), tl.float32)
    s1, s2, s3 = s0, s0, s0
    for step in tl.range(first, last, num_stages=1):
        if META.value.USE_PDL:
            pdl_launch_dependents(last - step - 1)
        start = step * META.value.BLOCK_K + own
        x, k = x_rows + k, tl.minimum(start + META.value.BLOCK_K, end - INPUTS)
        u0, u1, u2, u3, u_bits, u_second = load_column(codes, w1, w3, top, k, K, META)
        c0, c1, c2, c3, c_bits, c_second = load_column(codes, w1, w3, bottom, k, K, META)
        s0, s1, s2, s3 = add_words(
            x, start < end, w2, w4, t0, t1, t2, t3, t_bits, t_second, b0, b1, b2, b3, b_bits, b_second, s0, s1, s2, s3,
            META,
        )
        t0, t1, t2, t3, t_bits, t_second = u0, u1, u2, u3, u_bits, u_second
        b0, b1, b2, b3, b_bits, b_second = c0, c1, c2, c3, c_bits, c_second
    return sum_over_warps(s0, s1, s2, s3)


@triton.jit
def diagonal_sums(
    x: tl.tensor, codes: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor, w4: tl.tensor, w5: tl.tensor,
    tile: tl.tensor, N: tl.tensor, K: tl.tensor, META: tl.constexpr,
) -> tl.tensor:
    """For one row. Every thread has inputs of its own, which it loads once for all of the tile's columns.

    So a warp reads 512 bytes of a column in one piece. Row g of A and column g of B are then the stretch of k that the
    lanes 4 g to 4 g + 3 have, and the sum is that of D's diagonal.
    """
    INPUTS: tl.constexpr = 128 // META.value.BITS
    HALF: tl.constexpr = META.value.BLOCK_N // 2
    THREADS: tl.constexpr = 32 * META.value.NUM_WARPS
    thread, top = tl.arange(0, THREADS)[None, None, :], tile * 2 * HALF + 2 * tl.arange(0, HALF)[None, :, None]
    top, bottom = tl.minimum(top, N - 1), tl.minimum(top + 1, N - 1)
    s0 = tl.zeros((1, HALF, THREADS), tl.float32)
    s1, s2, s3 = s0, s0, s0
    for start in tl.range(0, K, META.value.BLOCK_K, num_stages=1):
        live, k = start + thread * INPUTS < K, tl.minimum(start + thread * INPUTS, K - INPUTS)
        t0, t1, t2, t3, t_bits, t_second = load_column(codes, w1, w3, top, k, K, META)
        b0, b1, b2, b3, b_bits, b_second = load_column(codes, w1, w3, bottom, k, K, META)
        if META.value.USE_PDL:
            pdl_launch_dependents(K - start - META.value.BLOCK_K)
        s0, s1, s2, s3 = add_words(
            x + k, live, w2, w4, t0, t1, t2, t3, t_bits, t_second, b0, b1, b2, b3, b_bits, b_second, s0, s1, s2, s3,
            META,
        )
    is_even, is_odd = thread // 4 % 8 == thread % 4 * 2, thread // 4 % 8 == thread % 4 * 2 + 1
    tops, bottoms = tl.where(is_even, s0, tl.where(is_odd, s1, 0.0)), tl.where(is_even, s2, tl.where(is_odd, s3, 0.0))
    tops, bottoms = tl.reshape(tops, (HALF, 1, THREADS)), tl.reshape(bottoms, (HALF, 1, THREADS))
    return tl.reshape(tl.sum(tl.where(tl.arange(0, 2)[None, :, None] == 0, tops, bottoms), 2), (2 * HALF,))
