"""LoRA's update of up to three layers that take the same input, in two launches.

    shrink  h[row, part, :RANK]                 = x[row, :K] @ A[part][:RANK, :K].T             in float32
    expand  out[row, first[part] + :N[part]]   += SCALE * h[row, part] @ B[part][:N[part], :RANK].T
"""

import triton
import triton.language as tl

from .hopper import pdl_hand_over, prefetch


@triton.jit
def of_part(part: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    chosen = first
    if part == 1:
        chosen = second
    if part == 2:
        chosen = third
    return chosen


@triton.jit
def shrink_kernel(
    x: tl.tensor, h: tl.tensor, a0: tl.tensor, a1: tl.tensor, a2: tl.tensor, K: tl.constexpr, RANK: tl.constexpr,
    BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    """The grid is (RANK, parts, rows). A program gives one number."""
    rank, part, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    a = of_part(part, a0, a1, a2) + rank * K
    if USE_PDL:
        prefetch(a.to(tl.int64), K * (a0.dtype.element_ty.primitive_bitwidth // 8))
    pdl_hand_over(USE_PDL)
    sums = tl.zeros((BLOCK_K,), tl.float32)
    for first in tl.static_range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + row * K + k, mask=k < K, other=0.0).to(tl.float32)
        sums += inputs * tl.load(a + k, mask=k < K, other=0.0).to(tl.float32)
    tl.store(h + (row * tl.num_programs(1) + part) * RANK + rank, tl.sum(sums))


@triton.jit(do_not_specialize=["first0", "first1", "first2", "n0", "n1", "n2", "width"])
def expand_kernel(
    h: tl.tensor, out: tl.tensor, b0: tl.tensor, b1: tl.tensor, b2: tl.tensor, first0: tl.tensor, first1: tl.tensor,
    first2: tl.tensor, n0: tl.tensor, n1: tl.tensor, n2: tl.tensor, width: tl.tensor, RANK: tl.constexpr,
    SCALE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    """The grid is (blocks of the widest part's columns, parts, rows)."""
    start, part, row = tl.program_id(0) * BLOCK_N, tl.program_id(1), tl.program_id(2)
    b, columns = of_part(part, b0, b1, b2) + start * RANK, of_part(part, n0, n1, n2) - start
    if USE_PDL:
        if columns > 0:
            BYTES: tl.constexpr = RANK * (b0.dtype.element_ty.primitive_bitwidth // 8)
            prefetch(b.to(tl.int64), tl.minimum(columns, BLOCK_N) * BYTES)
    pdl_hand_over(USE_PDL)
    n, r = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_R)[None, :]
    out += row * width + of_part(part, first0, first1, first2) + start + n
    base = tl.load(out, mask=n < columns, other=0.0).to(tl.float32)
    low = tl.load(h + (row * tl.num_programs(1) + part) * RANK + r, mask=r < RANK, other=0.0)
    up = tl.load(b + n[:, None] * RANK + r, mask=(n < columns)[:, None] & (r < RANK), other=0.0).to(tl.float32)
    tl.store(out, base + SCALE * tl.sum(up * low, 1), mask=n < columns)
