"""RMSNorm, with the residual sum before it. A program takes one row.

    total[row, :N] = x[row] + delta[row]                                    if has_delta, else total = x
    out[row, :N]   = total / sqrt(mean(total ** 2) + EPS) * (OFFSET + weight)
"""

import triton
import triton.language as tl

from .hopper import pdl_hand_over


@triton.jit(do_not_specialize=["has_delta"])
def rms_norm_kernel(
    x: tl.tensor, delta: tl.tensor, weight: tl.tensor, total: tl.tensor, out: tl.tensor, has_delta: tl.tensor,
    N: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK_N)
    place, live = tl.program_id(0).to(tl.int64) * N + column, column < N
    pdl_hand_over(USE_PDL)
    gain = tl.load(weight + column, mask=live, other=0.0).to(tl.float32) + OFFSET
    values = tl.load(x + place, mask=live, other=0.0).to(tl.float32)
    values += tl.load(delta + place, mask=live & (has_delta != 0), other=0.0).to(tl.float32)
    rounded = values.to(x.dtype.element_ty)
    tl.store(total + place, rounded, mask=live & (has_delta != 0))
    values = rounded.to(tl.float32)
    tl.store(out + place, values * tl.rsqrt(tl.sum(values * values) / N + EPS) * gain, mask=live)
