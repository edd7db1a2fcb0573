"""The main loop, which unpacks tiles of any format and feeds them to the tensor cores.

Recent Triton releases fold reshapes into addresses, so a tile goes from the packed words to the
tensor cores within each thread's registers. ADJACENT is 1 for older releases and cards, which
would move the tile through shared memory at each reshape; they get none.
"""

import triton
import triton.language as tl

from ...language.half2 import from_float16, from_floats, low_half, multiply, to_floats
from ...language.hopper import assume, pdl_launch_dependents, wgmma_wait
from ...language.tile_ops import below, dot


@triton.jit
def mma_sums(
    x_rows: tl.tensor, live_row: tl.tensor, w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor, w4: tl.tensor,
    w5: tl.tensor, tile: tl.tensor, first: tl.tensor, last: tl.tensor, N: tl.tensor, K: tl.tensor, groups: tl.tensor,
    period: tl.tensor, META: tl.constexpr,
) -> tl.tensor:
    """The [BLOCK_N, BLOCK_M] sums over the steps from `first` to `last`."""
    X_DTYPE: tl.constexpr = x_rows.dtype.element_ty
    PAIRS: tl.constexpr = META.value.BLOCK_K // 2
    # The next kernel's prefetch should start as this one's last loads do, while its blocks can still spread evenly.
    handover = last - tl.maximum(3, (last - first) // 6)
    live_x = tl.full(x_rows.shape, 1, tl.int1) if META.value.BLOCK_M > 32 else live_row

    total = tl.zeros((META.value.BLOCK_N, META.value.BLOCK_M), tl.float32)
    if META.value.USE_WGMMA:
        assume(last > first)
    for step in tl.range(first, last, num_stages=META.value.NUM_STAGES):
        if META.value.USE_PDL:
            pdl_launch_dependents(handover - step)
        start = step * META.value.BLOCK_K
        values, scale = META.value.unpack(w0, w1, w2, w3, w4, w5, tile, start, N, K, groups, period, META)
        if META.value.DTYPE != X_DTYPE:
            values = from_float16(values, X_DTYPE)
        if META.value.SCALES_SUMS:
            sums = add_product(tl.zeros_like(total), to_mma_order(values, META), x_rows, live_x, start, K, META)
            total += sums * to_mma_order(scale, META).to(tl.float32)
        else:
            ready = wgmma_wait() if META.value.USE_WGMMA else 0
            scaled = multiply(values, from_floats(scale.to(X_DTYPE), PAIRS), ready, X_DTYPE)
            total = add_product(total, to_mma_order(scaled, META), x_rows, live_x, start, K, META)
    return from_mma_order(total, META)


@triton.jit
def to_mma_order(tile: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """Reorders the tile so that a thread gets ADJACENT columns, STRIDE apart, which share their words.

    Of its operand, a tensor core gives each thread rows r and r + 8 of every block of 16.
    """
    WARPS: tl.constexpr = META.value.NUM_WARPS
    ADJACENT: tl.constexpr = META.value.ADJACENT
    STRIDE: tl.constexpr = META.value.STRIDE
    if ADJACENT > 1:
        RUNS: tl.constexpr = tile.shape[0] // WARPS // 8 // ADJACENT
        parts = tl.reshape(tile, (WARPS, RUNS, 8 // STRIDE, ADJACENT // 2, 2, STRIDE, tile.shape[1]))
        tile = tl.reshape(tl.permute(parts, (1, 3, 0, 4, 2, 5, 6)), tile.shape)
    return tile


@triton.jit
def from_mma_order(tile: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """The inverse of `to_mma_order`."""
    WARPS: tl.constexpr = META.value.NUM_WARPS
    ADJACENT: tl.constexpr = META.value.ADJACENT
    STRIDE: tl.constexpr = META.value.STRIDE
    if ADJACENT > 1:
        RUNS: tl.constexpr = tile.shape[0] // WARPS // 8 // ADJACENT
        parts = tl.reshape(tile, (RUNS, ADJACENT // 2, WARPS, 2, 8 // STRIDE, STRIDE, tile.shape[1]))
        tile = tl.reshape(tl.permute(parts, (2, 0, 4, 1, 3, 5, 6)), tile.shape)
    return tile


@triton.jit
def regroup(pairs: tl.tensor, inputs: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    """Reorders k alike in both operands, so that each `mma` takes four inputs that a thread read together.

    Triton would give it two from each of two reads, and a seventh of the loop would go to moving registers.
    """
    BLOCKS: tl.constexpr = inputs.shape[0] // 32
    pair_parts = tl.permute(tl.reshape(pairs, (pairs.shape[0], BLOCKS, 2, 4, 2)), (0, 1, 4, 3, 2))
    input_parts = tl.permute(tl.reshape(inputs, (BLOCKS, 2, 4, 2, 2, inputs.shape[1])), (0, 3, 2, 1, 4, 5))
    return tl.reshape(pair_parts, pairs.shape), tl.reshape(input_parts, inputs.shape)


@triton.jit
def add_product(
    total: tl.tensor, pairs: tl.tensor, rows: tl.tensor, live: tl.tensor, start: tl.tensor, K: tl.tensor,
    META: tl.constexpr,
) -> tl.tensor:
    """total + pairs @ x.T over the tile's stretch of k. `rows` points to the rows of x."""
    DTYPE: tl.constexpr = rows.dtype.element_ty
    if META.value.ADJACENT > 1:
        k = start + tl.arange(0, 2 * pairs.shape[1])[:, None]
        inputs = tl.load(rows + k, mask=live & below(k, K, META.value.WHOLE_K), other=0.0)
        if META.value.REGROUP:
            pairs, inputs = regroup(pairs, inputs)
        total = dot(to_floats(pairs, DTYPE), inputs, total)
    else:
        for odd in tl.static_range(2):
            k = start + odd + 2 * tl.arange(0, pairs.shape[1])[:, None]
            inputs = tl.load(rows + k, mask=live & below(k, K, META.value.WHOLE_K), other=0.0)
            total = dot(low_half(pairs >> 16 * odd, DTYPE), inputs, total)
    return total
