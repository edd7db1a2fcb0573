"""The matmul kernel, which unpacks the weight on the way to the tensor cores.

    out[M, N] = x[M, K] @ ((code - zero) * scale)[K, N] + bias[N]

It computes the transposed product. The weight is then the left operand, which may stay in registers, and BLOCK_M may
be as small as 8. gemv.py and staged.py have the loops for older cards and releases.

The grid is (blocks of rows, tiles of columns, splits of K).
"""

import triton
import triton.language as tl

from ...formats import columns_of, unpack
from ...language.half2 import from_floats, multiply, to_floats
from ...language.hopper import assume, pdl_launch_dependents, pdl_wait, prefetch, wgmma_wait
from ...language.split_k import peek_counter, store_sums
from .gemv import awq_sums, gptq_sums
from .mma import add_product, from_mma_order, to_mma_order
from .staged import staged_sums


@triton.jit(do_not_specialize=["M", "splits", "has_bias", "N", "K", "groups", "period"])
def matmul_kernel(
    x: tl.tensor, out: tl.tensor, scratch: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    g_idx: tl.tensor, bias: tl.tensor, M: tl.tensor, splits: tl.tensor, has_bias: tl.tensor, N: tl.tensor,
    K: tl.tensor, groups: tl.tensor, period: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, SPAN: tl.constexpr, ZERO_OFFSET: tl.constexpr, ACT_ORDER: tl.constexpr,
    N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr,
    NUM_WARPS: tl.constexpr, ADJACENT: tl.constexpr, NUM_STAGES: tl.constexpr, USE_WGMMA: tl.constexpr,
    USE_PDL: tl.constexpr, REGROUP: tl.constexpr, STAGED: tl.constexpr,
) -> None:
    row, tile = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :], tl.program_id(1)
    N = N // N_ALIGN * N_ALIGN  # tells the compiler that wide loads are aligned
    total, seen = multiply_tile(
        x, scratch, qweight, scales, zeros, g_idx, row % M, row < M, tile, tl.num_programs(1), splits, N, K, groups,
        period, FORMAT, BITS, GROUP_SIZE, SPAN, ZERO_OFFSET, ACT_ORDER, N_ALIGN, K_ALIGN, BLOCK_N, BLOCK_K, BLOCK_M,
        NUM_WARPS, ADJACENT, NUM_STAGES, USE_WGMMA, USE_PDL, REGROUP, STAGED,
    )
    column, live_column = columns_of(tile, N, period, FORMAT, BITS, SPAN, N_ALIGN, BLOCK_N)
    store_sums(total, out, scratch, bias, seen, row, row < M, column, live_column, M, N, splits, has_bias, NUM_WARPS)


@triton.jit
def multiply_tile(
    x: tl.tensor, scratch: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, g_idx: tl.tensor,
    source: tl.tensor, live_row: tl.tensor, tile: tl.tensor, tiles: tl.tensor, splits: tl.tensor, N: tl.tensor,
    K: tl.tensor, groups: tl.tensor, period: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, SPAN: tl.constexpr, ZERO_OFFSET: tl.constexpr, ACT_ORDER: tl.constexpr,
    N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr,
    NUM_WARPS: tl.constexpr, ADJACENT: tl.constexpr, NUM_STAGES: tl.constexpr, USE_WGMMA: tl.constexpr,
    USE_PDL: tl.constexpr, REGROUP: tl.constexpr, STAGED: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """This split's [BLOCK_N, BLOCK_M] sums of x[source] @ weight, for one of the weight's `tiles` tiles of columns.

    Also returns the `seen` that `store_sums` needs. `source` and `live_row` are [1, BLOCK_M]. Every `source` must be a
    row of x: some tiles read the rows that are not live too, which is cheaper there than masking.
    """
    K, split = K // K_ALIGN * K_ALIGN, tl.program_id(2)
    steps = tl.cdiv(K, BLOCK_K)
    first, last = split * steps // splits, (split + 1) * steps // splits
    if USE_PDL:
        if FORMAT != "hqq" and (K_ALIGN >= BLOCK_K and N_ALIGN >= BLOCK_N):
            # The first two steps of a split are one stretch of memory. Each tile fetches a share of it.
            STEP: tl.constexpr = BLOCK_N * BLOCK_K * BITS // 8
            share = tl.minimum(last - first, 2) * STEP
            prefetch(qweight.to(tl.int64) + first.to(tl.int64) * STEP * tiles + tile * share, share)
        pdl_wait()

    seen = peek_counter(scratch, splits)
    if BLOCK_M == 1 and FORMAT == "awq":
        total = awq_sums(
            x + tl.max(source) * K, qweight, scales, zeros, tile, first, last, N, K, GROUP_SIZE, N_ALIGN, BLOCK_N,
            BLOCK_K,
        )[:, None]
    elif BLOCK_M == 1:
        total = gptq_sums(
            x + tl.max(source) * K, qweight, scales, zeros, tile, first, last, N, K, BITS, GROUP_SIZE, ZERO_OFFSET,
            N_ALIGN, BLOCK_N, BLOCK_K, FORMAT == "float-zeros",
        )[:, None]
    elif STAGED:
        total = staged_sums(
            x + tl.trans(source) * K, qweight, scales, zeros, tile, first, last, N, FORMAT, GROUP_SIZE, ZERO_OFFSET,
            N_ALIGN, BLOCK_N, BLOCK_K,
        )
    else:
        total = tile_sums(
            x + source * K, live_row, qweight, scales, zeros, g_idx, tile, first, last, N, K, groups, period, FORMAT,
            BITS, GROUP_SIZE, SPAN, ZERO_OFFSET, ACT_ORDER, N_ALIGN, K_ALIGN, BLOCK_N, BLOCK_K, BLOCK_M, NUM_WARPS,
            ADJACENT, NUM_STAGES, USE_WGMMA, USE_PDL, REGROUP,
        )
    return total, seen


@triton.jit
def tile_sums(
    x_rows: tl.tensor, live_row: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, g_idx: tl.tensor,
    tile: tl.tensor, first: tl.tensor, last: tl.tensor, N: tl.tensor, K: tl.tensor, groups: tl.tensor,
    period: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr, GROUP_SIZE: tl.constexpr, SPAN: tl.constexpr,
    ZERO_OFFSET: tl.constexpr, ACT_ORDER: tl.constexpr, N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, NUM_WARPS: tl.constexpr,
    ADJACENT: tl.constexpr, NUM_STAGES: tl.constexpr, USE_WGMMA: tl.constexpr, USE_PDL: tl.constexpr,
    REGROUP: tl.constexpr,
) -> tl.tensor:
    """The steps from `first` to `last` on the tensor cores, for any format."""
    DTYPE: tl.constexpr = x_rows.dtype.element_ty
    # bf16's mantissa is too short for an 8-bit code, or for HQQ's fractional zeros.
    UNPACKED: tl.constexpr = tl.float16 if BITS == 8 or FORMAT == "hqq" else DTYPE
    WHOLE: tl.constexpr = K_ALIGN >= BLOCK_K
    # In a wide tile a thread's share of an AWQ word is one half, which holds every other column.
    STRIDE: tl.constexpr = 2 if FORMAT == "awq" and (ADJACENT > 1 and NUM_WARPS >= 4) else 1
    # With one scale for a column's step, and fewer sums than weights, it is the sums that are scaled.
    SCALES_SUMS: tl.constexpr = FORMAT != "hqq" and (SPAN == BLOCK_K and BLOCK_M <= 32)
    # The next kernel's prefetch should start as this one's last loads do, while its blocks can still spread evenly.
    handover = last - tl.maximum(3, (last - first) // 6)
    live_x = tl.full(x_rows.shape, 1, tl.int1) if BLOCK_M > 32 else live_row

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    if USE_WGMMA:
        assume(last > first)
    for step in tl.range(first, last, num_stages=NUM_STAGES):
        if USE_PDL:
            pdl_launch_dependents(handover - step)
        start = step * BLOCK_K
        centred, scale = unpack(
            qweight, scales, zeros, g_idx, tile, start, N, K, groups, period, FORMAT, BITS, GROUP_SIZE, SPAN,
            ZERO_OFFSET, ACT_ORDER, N_ALIGN, K_ALIGN, BLOCK_N, BLOCK_K, UNPACKED, NUM_WARPS * 32 if ADJACENT > 1 else 0,
            STRIDE, SCALES_SUMS,
        )
        if UNPACKED != DTYPE:
            centred = from_floats(to_floats(centred, UNPACKED).to(tl.float32).to(DTYPE), BLOCK_K // 2)
        if SCALES_SUMS:
            centred = to_mma_order(centred, NUM_WARPS, ADJACENT, STRIDE)
            sums = add_product(tl.zeros_like(total), centred, x_rows, live_x, start, K, WHOLE, ADJACENT, REGROUP)
            total += sums * to_mma_order(scale, NUM_WARPS, ADJACENT, STRIDE).to(tl.float32)
        else:
            ready = wgmma_wait() if USE_WGMMA else 0
            scaled = multiply(centred, from_floats(scale.to(DTYPE), BLOCK_K // 2), ready, DTYPE)
            scaled = to_mma_order(scaled, NUM_WARPS, ADJACENT, STRIDE)
            total = add_product(total, scaled, x_rows, live_x, start, K, WHOLE, ADJACENT, REGROUP)
    return from_mma_order(total, NUM_WARPS, ADJACENT, STRIDE)
