"""The fused kernel: out = x @ weight + bias, unpacking the weight on the way to the tensor cores.

It computes the transposed product. The weight is then the left operand, which may stay in
registers, and the tile of rows may be as narrow as 8. Sizes are run-time values, so the layers of
a model share their compiled kernels. The grid is (blocks of rows, tiles of columns, splits of K).
"""

import triton
import triton.language as tl

from .formats import columns_of, unpack
from .hopper import admit_next_kernel, await_previous_kernel, await_products, prefetch, promise
from .pairs import from_floats, multiply, to_floats
from .split_k import peek_counter, store_sums
from .tensor_cores import add_product, collect, deal


@triton.jit(do_not_specialize=["M", "splits", "has_bias", "N", "K", "groups", "period"])
def matmul_kernel(
    x: tl.tensor, out: tl.tensor, scratch: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    g_idx: tl.tensor, bias: tl.tensor, M: tl.tensor, splits: tl.tensor, has_bias: tl.tensor, N: tl.tensor,
    K: tl.tensor, groups: tl.tensor, period: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr,
    GROUP: tl.constexpr, SPAN: tl.constexpr, ZERO_OFFSET: tl.constexpr, ACT_ORDER: tl.constexpr,
    N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
    WARPS: tl.constexpr, ADJACENT: tl.constexpr, STAGES: tl.constexpr, ASYNC_PRODUCTS: tl.constexpr,
    OVERLAP: tl.constexpr, REGROUP: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    multiply_tile(
        x, out, scratch, qweight, scales, zeros, g_idx, bias, row % M, row, row < M, M, splits, has_bias, N, K, groups,
        period, FORMAT, BITS, GROUP, SPAN, ZERO_OFFSET, ACT_ORDER, N_ALIGN, K_ALIGN, COLUMNS, DEPTH, ROWS, WARPS,
        ADJACENT, STAGES, ASYNC_PRODUCTS, OVERLAP, REGROUP,
    )


@triton.jit
def multiply_tile(
    x: tl.tensor, out: tl.tensor, scratch: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    g_idx: tl.tensor, bias: tl.tensor, source: tl.tensor, row: tl.tensor, live_row: tl.tensor, M: tl.tensor,
    splits: tl.tensor, has_bias: tl.tensor, N: tl.tensor, K: tl.tensor, groups: tl.tensor, period: tl.tensor,
    FORMAT: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, ZERO_OFFSET: tl.constexpr,
    ACT_ORDER: tl.constexpr, N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, WARPS: tl.constexpr, ADJACENT: tl.constexpr, STAGES: tl.constexpr,
    ASYNC_PRODUCTS: tl.constexpr, OVERLAP: tl.constexpr, REGROUP: tl.constexpr,
) -> None:
    """out[row] = x[source] @ weight + bias where `live_row`, of M rows in all. The three are [1, ROWS].

    Every `source` must exist: a wide tile reads the dead rows too, which is cheaper there than masking.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    # bf16's mantissa is too short for an 8-bit code, or for HQQ's fractional zeros.
    UNPACKED: tl.constexpr = tl.float16 if BITS == 8 or FORMAT == "hqq" else DTYPE
    WHOLE: tl.constexpr = K_ALIGN >= DEPTH
    # In a wide tile a thread's share of an AWQ word is one half, which holds every other column.
    STRIDE: tl.constexpr = 2 if FORMAT == "awq" and (ADJACENT > 1 and WARPS >= 4) else 1
    N, K = N // N_ALIGN * N_ALIGN, K // K_ALIGN * K_ALIGN  # tells the compiler that wide loads are aligned
    tile, split = tl.program_id(1), tl.program_id(2)
    steps = tl.cdiv(K, DEPTH)
    first, last = split * steps // splits, (split + 1) * steps // splits

    if OVERLAP:
        if FORMAT != "hqq" and (WHOLE and N_ALIGN >= COLUMNS):
            # The first two steps of a split are one stretch of memory. Each tile fetches a share of it.
            STEP: tl.constexpr = COLUMNS * DEPTH * BITS // 8
            share = tl.minimum(last - first, 2) * STEP
            prefetch(qweight.to(tl.int64) + first.to(tl.int64) * STEP * tl.num_programs(1) + tile * share, share)
        await_previous_kernel()
    # The next kernel's prefetch should start as this one's last loads do, while its blocks can still spread evenly.
    handover = last - tl.maximum(3, (last - first) // 6)

    seen = peek_counter(scratch, splits)
    x_rows = x + source * K
    live_x = tl.full(source.shape, 1, tl.int1) if ROWS > 32 else live_row

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    if ASYNC_PRODUCTS:
        promise(last > first)
    for step in tl.range(first, last, num_stages=STAGES):
        if OVERLAP:
            admit_next_kernel(handover - step)
        start = step * DEPTH
        centred, scale = unpack(
            qweight, scales, zeros, g_idx, tile, start, N, K, groups, period, FORMAT, BITS, GROUP, SPAN, ZERO_OFFSET,
            ACT_ORDER, N_ALIGN, K_ALIGN, COLUMNS, DEPTH, UNPACKED, WARPS * 32 if ADJACENT > 1 else 0, STRIDE,
        )
        if UNPACKED != DTYPE:
            centred = from_floats(to_floats(centred, UNPACKED).to(tl.float32).to(DTYPE), DEPTH // 2)
        if scale.shape[1] == 1 and ROWS <= 32:  # there are fewer sums than weights, so scale the sums
            centred = deal(centred, WARPS, ADJACENT, STRIDE)
            sums = add_product(tl.zeros_like(total), centred, x_rows, live_x, start, K, WHOLE, ADJACENT, REGROUP)
            total += sums * deal(scale, WARPS, ADJACENT, STRIDE).to(tl.float32)
        else:
            ready = await_products() if ASYNC_PRODUCTS else 0
            scaled = multiply(centred, from_floats(scale.to(DTYPE), DEPTH // 2), ready, DTYPE)
            scaled = deal(scaled, WARPS, ADJACENT, STRIDE)
            total = add_product(total, scaled, x_rows, live_x, start, K, WHOLE, ADJACENT, REGROUP)
    total = collect(total, WARPS, ADJACENT, STRIDE)

    column, live_column = columns_of(tile, N, period, FORMAT, BITS, SPAN, N_ALIGN, COLUMNS)
    store_sums(total, out, scratch, bias, seen, row, live_row, column, live_column, M, N, splits, has_bias, WARPS)
