"""A router's choice of experts. A program takes one row, and among equal values the first wins.

    values[row, :K], indices[row, :K] = the K largest of x[row, :N], the largest first, and where they are
"""

import triton
import triton.language as tl

from .hopper import pdl_hand_over


@triton.jit
def top_k_kernel(
    x: tl.tensor, values: tl.tensor, indices: tl.tensor, N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_hand_over(USE_PDL)
    row, column = tl.program_id(0), tl.arange(0, BLOCK_N)
    scores = tl.load(x + row * N + column, mask=column < N, other=0.0)
    # Integers in the order of the floats, with NaN on top as in torch. The low bits settle a tie.
    floats = scores.to(tl.float32)
    bits = floats.to(tl.int32, bitcast=True)
    ordered = tl.where(floats != floats, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
    keys = tl.where(column < N, (ordered.to(tl.int64) + 2**31) * BLOCK_N + BLOCK_N - column, 0)
    place = tl.full((BLOCK_N,), K, tl.int32)
    for rank in tl.static_range(K):
        is_best = keys == tl.max(keys)
        place, keys = tl.where(is_best, rank, place), tl.where(is_best, 0, keys)
    tl.store(values + row * K + place, scores, mask=place < K)
    tl.store(indices + row * K + place, column, mask=place < K)
