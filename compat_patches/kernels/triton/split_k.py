"""Adds up the partial sums of a split along K, within the same launch and in a fixed order.

Each output tile has a 64-bit ticket counter, and whoever draws the last ticket does the sum. The
counter marks itself as valid with a tag, so scratch memory needs no clearing: any uninitialised
buffer will do, which is what makes streams and CUDA graphs simple.
"""

import triton
import triton.language as tl

from .pairs import INTERPRETED

# The upper 56 bits of a counter in use. Half of it is a signalling NaN, which no sum produces.
IN_USE = tl.constexpr(0x7FA5C3E1_9D274B00)


@triton.jit
def is_last_to_arrive(counter: tl.tensor, seen: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """`seen` is what the counter held at any time since this program began."""
    # Claim the counter unless it was in use. If the swap fails, another program has claimed it since.
    unclaimed = tl.where(seen >> 8 == IN_USE >> 8, 0, seen)
    claimed = seen * 0 + IN_USE
    if INTERPRETED:
        tl.atomic_cas(counter, unclaimed, claimed)
    else:  # tl.atomic_cas would wait for the result, and Triton 3.1 cannot compile it for 64 bits
        tl.inline_asm_elementwise(
            "{.reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; @p atom.cas.b64 $0, [$1], $2, $3;}",
            "=l,l,l,l", [counter.to(tl.int64), unclaimed, claimed], tl.int64, False, 1,
        )
    tl.debug_barrier()
    return tl.atomic_add(counter, 1) & 255 == splits - 1


@triton.jit
def sum_partials(
    partials: tl.tensor, live: tl.tensor, stride: tl.tensor, splits: tl.tensor, BATCH: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(partials.shape, tl.float32)
    for first in range(0, splits, BATCH):
        for i in tl.static_range(BATCH):  # unrolled, so that the loads wait together
            mask = live & (first + i < splits)
            total += tl.load(partials + (first + i) * stride, mask=mask, other=0.0, cache_modifier=".cg")
    return total
