"""Feeds a tile of pairs to the tensor cores.

Recent Triton releases fold reshapes into addresses, so a tile goes from the packed words to the
tensor cores within each thread's registers. ADJACENT is 1 for older releases and cards, which
would move the tile through shared memory at each reshape; they get none.
"""

import triton
import triton.language as tl

from .pairs import INTERPRETED, low_half, to_floats
from .tensors import below


@triton.jit
def deal(tile: tl.tensor, WARPS: tl.constexpr, ADJACENT: tl.constexpr) -> tl.tensor:
    """Reorders the tile so that a thread gets ADJACENT neighbouring columns, which share their words.

    Of its operand, a tensor core gives each thread rows r and r + 8 of every block of 16.
    """
    if ADJACENT > 1:
        RUNS: tl.constexpr = tile.shape[0] // WARPS // 8 // ADJACENT
        parts = tl.reshape(tile, (WARPS, RUNS, 8, ADJACENT // 2, 2, tile.shape[1]))
        tile = tl.reshape(tl.permute(parts, (1, 3, 0, 4, 2, 5)), tile.shape)
    return tile


@triton.jit
def collect(tile: tl.tensor, WARPS: tl.constexpr, ADJACENT: tl.constexpr) -> tl.tensor:
    """The inverse of `deal`."""
    if ADJACENT > 1:
        RUNS: tl.constexpr = tile.shape[0] // WARPS // 8 // ADJACENT
        parts = tl.reshape(tile, (RUNS, ADJACENT // 2, WARPS, 2, 8, tile.shape[1]))
        tile = tl.reshape(tl.permute(parts, (2, 0, 4, 1, 3, 5)), tile.shape)
    return tile


@triton.jit
def dot(weights: tl.tensor, inputs: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # its bf16 dot is silently wrong
        weights, inputs = weights.to(tl.float32), inputs.to(tl.float32)
    return tl.dot(weights, inputs, total)


@triton.jit
def add_product(
    total: tl.tensor, pairs: tl.tensor, rows: tl.tensor, live: tl.tensor, start: tl.tensor, K: tl.tensor,
    WHOLE: tl.constexpr, ADJACENT: tl.constexpr,
) -> tl.tensor:
    """total + pairs @ x.T over the tile's stretch of k. `rows` points to the rows of x."""
    DTYPE: tl.constexpr = rows.dtype.element_ty
    if ADJACENT > 1:
        k = start + tl.arange(0, 2 * pairs.shape[1])[:, None]
        total = dot(to_floats(pairs, DTYPE), tl.load(rows + k, mask=live & below(k, K, WHOLE), other=0.0), total)
    else:
        for odd in tl.static_range(2):
            k = start + odd + 2 * tl.arange(0, pairs.shape[1])[:, None]
            inputs = tl.load(rows + k, mask=live & below(k, K, WHOLE), other=0.0)
            total = dot(low_half(pairs >> 16 * odd, DTYPE), inputs, total)
    return total
