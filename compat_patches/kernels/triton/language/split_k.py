"""Adds up the partial sums of a split along K, within the same launch and in a fixed order.

Each output tile has a 64-bit counter. A program stores its partial sums and counts itself in, and the last to arrive
adds them all up. A counter counts only if its upper bits hold a tag, and the first program to find no tag resets it.
So scratch memory needs no clearing: any uninitialised buffer will do, which keeps streams and CUDA graphs simple.
"""

import triton
import triton.language as tl

from .tile_ops import INTERPRETED

# The upper 56 bits of a counter in use. Half of it is a signalling NaN, which no sum produces.
IN_USE = tl.constexpr(0x7FA5C3E1_9D274B00)


@triton.jit
def tile_counter(scratch: tl.tensor) -> tl.tensor:
    return scratch.to(tl.pointer_type(tl.int64)) + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def peek_counter(scratch: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """What `store_sums` needs as `seen`. Called ahead of the main loop, its wait costs nothing."""
    return tl.load(tile_counter(scratch), mask=splits > 1, other=0, volatile=True)


@triton.jit
def store_sums(
    total: tl.tensor, out: tl.tensor, scratch: tl.tensor, bias: tl.tensor, seen: tl.tensor, row: tl.tensor,
    live_row: tl.tensor, column: tl.tensor, live_column: tl.tensor, M: tl.tensor, N: tl.tensor, splits: tl.tensor,
    has_bias: tl.tensor, NUM_WARPS: tl.constexpr,
) -> None:
    """Stores a split's [columns, rows] sums into out[M, N]. The grid is (blocks of rows, tiles of columns, splits)."""
    BLOCK_N: tl.constexpr = total.shape[0]
    offset = tl.load(bias + column, mask=live_column & (has_bias != 0), other=0.0).to(tl.float32)[:, None]
    target, live = out + row * N + column[:, None], live_row & live_column[:, None]
    if splits == 1:
        epilogue(total, offset, target, live)
    else:
        # Scratch holds the counters, padded to 128 bytes, then the partial sums as [splits, M, width].
        width = tl.num_programs(1) * BLOCK_N
        partials = scratch + tl.cdiv(tl.num_programs(0) * tl.num_programs(1), 16) * 32
        partials += row * width + tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        tl.store(partials + tl.program_id(2) * M * width, total, mask=live_row)
        counter = tile_counter(scratch)
        if is_last_to_arrive(counter, seen, splits):
            PER_THREAD: tl.constexpr = total.shape[1] * BLOCK_N // (NUM_WARPS * 32)
            BATCH: tl.constexpr = 8 if PER_THREAD <= 16 else 4 if PER_THREAD <= 32 else 1
            epilogue(sum_partials(partials, live_row, M * width, splits, BATCH), offset, target, live)
            tl.store(counter, 0)


@triton.jit
def epilogue(sums: tl.tensor, bias: tl.tensor, target: tl.tensor, live: tl.tensor) -> None:
    """What becomes of a tile's finished float32 sums. It runs once for each tile, in every kernel, split or not."""
    tl.store(target, sums + bias, mask=live)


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
