"""The matmul kernel, which unpacks the weight on the way to the tensor cores.

    out[M, N] = x[M, K] @ weight[K, N] + bias[N]

It computes the transposed product. The weight is then the left operand, which may stay in registers, and BLOCK_M may
be as small as 8. The grid is (blocks of rows, tiles of columns, splits of K).
"""

import triton
import triton.language as tl

from ...language.hopper import pdl_wait, prefetch
from ...language.split_k import peek_counter, store_sums
from ...language.tile_ops import below
from .mma import mma_sums


@triton.jit(do_not_specialize=["M", "splits", "has_bias", "N", "K", "groups", "period"])
def matmul_kernel(
    x: tl.tensor, out: tl.tensor, scratch: tl.tensor, w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor,
    w4: tl.tensor, w5: tl.tensor, bias: tl.tensor, M: tl.tensor, splits: tl.tensor, has_bias: tl.tensor, N: tl.tensor,
    K: tl.tensor, groups: tl.tensor, period: tl.tensor, META: tl.constexpr,
) -> None:
    row, tile = tl.program_id(0) * META.value.BLOCK_M + tl.arange(0, META.value.BLOCK_M)[None, :], tl.program_id(1)
    N = N // META.value.N_ALIGN * META.value.N_ALIGN  # tells the compiler that wide loads are aligned
    if META.value.LOOP == "diagonal":  # its programs are so short that a division would show
        M, splits = tl.full((), 2**30, tl.int32), tl.full((), 1, tl.int32)
    source = row if META.value.BLOCK_M == 1 else row % M
    total, seen, column, live = multiply_tile(
        x, scratch, w0, w1, w2, w3, w4, w5, source, row < M, tile, tl.num_programs(1), splits, N, K, groups, period,
        META,
    )
    WARPS: tl.constexpr = META.value.NUM_WARPS
    store_sums(total, out, scratch, bias, seen, row, row < M, column, live, M, N, splits, has_bias, WARPS)


@triton.jit
def multiply_tile(
    x: tl.tensor, scratch: tl.tensor, w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor, w4: tl.tensor,
    w5: tl.tensor, source: tl.tensor, live_row: tl.tensor, tile: tl.tensor, tiles: tl.tensor, splits: tl.tensor,
    N: tl.tensor, K: tl.tensor, groups: tl.tensor, period: tl.tensor, META: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]":
    """This split's [BLOCK_N, BLOCK_M] sums of x[source] @ weight, for one of the weight's `tiles` tiles of columns.

    Also returns what `store_sums` needs: `seen`, the columns, and which of them exist. `source` and `live_row` are
    [1, BLOCK_M]. Every `source` must be a row of x: some tiles read the rows that are not live too, which is cheaper
    there than masking.
    """
    K, split = K // META.value.K_ALIGN * META.value.K_ALIGN, tl.program_id(2)
    steps = tl.cdiv(K, META.value.BLOCK_K)
    first, last = split * steps // splits, (split + 1) * steps // splits
    if META.value.LOOP == "preloaded":
        x_row = x + tl.max(source) * K
        total, seen = META.value.preloaded(x_row, scratch, w0, w1, w2, tile, first, last, splits, N, K, META)
        total = total[:, None]
    else:
        wait_for_input(w0, tile, tiles, first, last, N, K, META)
        seen = peek_counter(scratch, splits)
        total = sums_of_tile(x, w0, w1, w2, w3, w4, w5, source, live_row, tile, first, last, N, K, groups, period, META)
    column = META.value.columns(tile, N, period, META)
    live = below(column, N, META.value.WHOLE_N)
    if META.value.SCALES_COLUMNS:
        total *= META.value.column_scales(w0, w1, w2, w3, w4, w5, column, live, META)[:, None]
    return total, seen, column, live


@triton.jit
def wait_for_input(
    w0: tl.tensor, tile: tl.tensor, tiles: tl.tensor, first: tl.tensor, last: tl.tensor, N: tl.tensor, K: tl.tensor,
    META: tl.constexpr,
) -> None:
    """A dependent launch has the first of its codes brought into L2 meanwhile."""
    if META.value.USE_PDL:
        if META.value.K_MAJOR and (META.value.WHOLE_K and META.value.WHOLE_N):
            # The first two steps of a split are one stretch of memory. Each tile fetches a share of it.
            STEP: tl.constexpr = META.value.BLOCK_N * META.value.BLOCK_K * META.value.BITS // 8
            share = tl.minimum(last - first, 2) * STEP
            prefetch(w0.to(tl.int64) + first.to(tl.int64) * STEP * tiles + tile * share, share)
        if META.value.LOOP == "diagonal":
            if tile < 1024:  # later programs have nothing to wait for
                size, start = K // (8 // META.value.BITS), tile * META.value.BLOCK_N
                prefetch(w0.to(tl.int64) + start * size, tl.minimum(N - start, META.value.BLOCK_N) * size)
        pdl_wait()


@triton.jit
def sums_of_tile(
    x: tl.tensor, w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor, w4: tl.tensor, w5: tl.tensor,
    source: tl.tensor, live_row: tl.tensor, tile: tl.tensor, first: tl.tensor, last: tl.tensor, N: tl.tensor,
    K: tl.tensor, groups: tl.tensor, period: tl.tensor, META: tl.constexpr,
) -> tl.tensor:
    if META.value.LOOP == "gemv":
        x_row = x + tl.max(source) * K
        total = META.value.gemv(x_row, w0, w1, w2, w3, w4, w5, tile, first, last, N, K, groups, META)[:, None]
    elif META.value.LOOP == "staged":
        total = META.value.staged(x + tl.trans(source) * K, w0, w1, w2, w3, w4, w5, tile, first, last, N, META)
    elif META.value.LOOP == "fragments":
        total = META.value.fragments(x + source * K, w0, w1, w2, w3, w4, w5, tile, first, last, N, K, META)
    elif META.value.LOOP == "diagonal":
        total = META.value.diagonal(x + tl.max(source) * K, w0, w1, w2, w3, w4, w5, tile, N, K, META)[:, None]
    else:
        tl.static_assert(META.value.LOOP == "mma")
        x_rows = x + source * K
        total = mma_sums(x_rows, live_row, w0, w1, w2, w3, w4, w5, tile, first, last, N, K, groups, period, META)
    return total
