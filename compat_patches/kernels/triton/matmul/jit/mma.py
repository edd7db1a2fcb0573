"""Feeds a tile of pairs to the tensor cores.

Recent Triton releases fold reshapes into addresses, so a tile goes from the packed words to the
tensor cores within each thread's registers. ADJACENT is 1 for older releases and cards, which
would move the tile through shared memory at each reshape; they get none.
"""

import triton
import triton.language as tl

from ...language.half2 import INTERPRETED, low_half, to_floats
from ...language.tile_ops import below


@triton.jit
def to_mma_order(tile: tl.tensor, NUM_WARPS: tl.constexpr, ADJACENT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Reorders the tile so that a thread gets ADJACENT columns, STRIDE apart, which share their words.

    Of its operand, a tensor core gives each thread rows r and r + 8 of every block of 16.
    """
    if ADJACENT > 1:
        RUNS: tl.constexpr = tile.shape[0] // NUM_WARPS // 8 // ADJACENT
        parts = tl.reshape(tile, (NUM_WARPS, RUNS, 8 // STRIDE, ADJACENT // 2, 2, STRIDE, tile.shape[1]))
        tile = tl.reshape(tl.permute(parts, (1, 3, 0, 4, 2, 5, 6)), tile.shape)
    return tile


@triton.jit
def from_mma_order(tile: tl.tensor, NUM_WARPS: tl.constexpr, ADJACENT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """The inverse of `to_mma_order`."""
    if ADJACENT > 1:
        RUNS: tl.constexpr = tile.shape[0] // NUM_WARPS // 8 // ADJACENT
        parts = tl.reshape(tile, (RUNS, ADJACENT // 2, NUM_WARPS, 2, 8 // STRIDE, STRIDE, tile.shape[1]))
        tile = tl.reshape(tl.permute(parts, (2, 0, 4, 1, 3, 5, 6)), tile.shape)
    return tile


@triton.jit
def dot(weights: tl.tensor, inputs: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # its bf16 dot is silently wrong
        weights, inputs = weights.to(tl.float32), inputs.to(tl.float32)
    return tl.dot(weights, inputs, total)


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
    WHOLE: tl.constexpr, ADJACENT: tl.constexpr, REGROUP: tl.constexpr,
) -> tl.tensor:
    """total + pairs @ x.T over the tile's stretch of k. `rows` points to the rows of x."""
    DTYPE: tl.constexpr = rows.dtype.element_ty
    if ADJACENT > 1:
        k = start + tl.arange(0, 2 * pairs.shape[1])[:, None]
        inputs = tl.load(rows + k, mask=live & below(k, K, WHOLE), other=0.0)
        if REGROUP:
            pairs, inputs = regroup(pairs, inputs)
        total = dot(to_floats(pairs, DTYPE), inputs, total)
    else:
        for odd in tl.static_range(2):
            k = start + odd + 2 * tl.arange(0, pairs.shape[1])[:, None]
            inputs = tl.load(rows + k, mask=live & below(k, K, WHOLE), other=0.0)
            total = dot(low_half(pairs >> 16 * odd, DTYPE), inputs, total)
    return total
