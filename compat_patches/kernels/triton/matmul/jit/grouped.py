"""The matmul kernel over several weights in one launch. It finds them through a table of addresses.

    out[slot] = x[slot // slots_per_row] @ [weight[0, expert] | weight[1, expert] | weight[2, expert]] + biases

The weights side by side are the parts: q, k and v, or gate and up. They have N0, N1 and N2 columns; 0 for none.

With MOE, a slot is one token's choice of one expert: slot = token * top_k + rank. A block is up to BLOCK_M slots of one
expert. The host never learns the routing, so it launches as many blocks as the worst routing needs, and those that get
no slot end at once. Without MOE there is one expert, and a slot is a row of x.
"""

import triton
import triton.language as tl

from ...formats import columns_of
from ...language.hopper import pdl_wait
from ...language.split_k import store_sums
from ...language.tile_ops import address_in_table
from .matmul import multiply_tile


@triton.jit
def slots_of_block(
    topk_ids: tl.tensor, routing: tl.tensor, slots: tl.tensor, is_sorted: tl.tensor, BLOCK_M: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """This program's expert, its [1, BLOCK_M] slots, and how many of them count.

    If `is_sorted`, `route_kernel` has filled `routing`. Otherwise each slot is a block of its own.
    """
    block = tl.program_id(0)
    described = routing + slots + 3 * block
    choice = tl.load(topk_ids + block, mask=is_sorted == 0, other=0).to(tl.int32)
    expert = choice + tl.load(described, mask=is_sorted != 0, other=0)
    first = tl.load(described + 1, mask=is_sorted != 0, other=0)
    count = tl.load(described + 2, mask=is_sorted != 0, other=1)
    place = tl.arange(0, BLOCK_M)[None, :] % tl.maximum(count, 1)
    return expert, tl.load(routing + first + place, mask=(is_sorted != 0) & (count > 0), other=block), count


@triton.jit(do_not_specialize=[
    "slots", "splits", "has_bias", "N0", "N1", "N2", "K", "groups", "experts", "slots_per_row", "is_sorted",
])
def grouped_kernel(
    x: tl.tensor, out: tl.tensor, scratch: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    g_idx: tl.tensor, bias: tl.tensor, topk_ids: tl.tensor, routing: tl.tensor, slots: tl.tensor, splits: tl.tensor,
    has_bias: tl.tensor, N0: tl.tensor, N1: tl.tensor, N2: tl.tensor, K: tl.tensor, groups: tl.tensor,
    experts: tl.tensor, slots_per_row: tl.tensor, is_sorted: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, SPAN: tl.constexpr, ZERO_OFFSET: tl.constexpr, ACT_ORDER: tl.constexpr,
    N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr,
    NUM_WARPS: tl.constexpr, ADJACENT: tl.constexpr, NUM_STAGES: tl.constexpr, USE_WGMMA: tl.constexpr,
    USE_PDL: tl.constexpr, REGROUP: tl.constexpr, STAGED: tl.constexpr, MOE: tl.constexpr, HAS_GAPS: tl.constexpr,
) -> None:
    """The five weight arguments are one table of [parts, experts, 5] entries, under each tensor's type.

    With HAS_GAPS, a weight whose entries are 0 is left to another launch.
    """
    place = tl.arange(0, BLOCK_M)[None, :]
    if MOE:
        if USE_PDL:
            pdl_wait()  # for the routing
        expert, slot, count = slots_of_block(topk_ids, routing, slots, is_sorted, BLOCK_M)
        source = (slot // slots_per_row).to(tl.int64)
        slot = slot.to(tl.int64)
    else:
        expert, slot, count = 0, tl.program_id(0) * BLOCK_M + place, slots - tl.program_id(0) * BLOCK_M
        source = slot % slots

    # Each part has whole tiles of columns.
    tile, tiles0, tiles1 = tl.program_id(1), tl.cdiv(N0, BLOCK_N), tl.cdiv(N1, BLOCK_N)
    past0, past1 = (tile >= tiles0).to(tl.int32), (tile >= tiles0 + tiles1).to(tl.int32)
    tile -= past0 * tiles0 + past1 * tiles1
    N = (N0 + past0 * (N1 - N0) + past1 * (N2 - N1)) // N_ALIGN * N_ALIGN
    out += (past0 * N0 + past1 * N1) // N_ALIGN * N_ALIGN
    entry = ((past0 + past1) * experts + expert) * 5

    has_work = (count > 0) & (expert >= 0) & (expert < experts)
    if HAS_GAPS:
        has_work &= tl.load(qweight.to(tl.pointer_type(tl.int64)) + entry, mask=has_work, other=0) != 0
    if has_work:
        own_bias = address_in_table(bias, entry + 4)
        total, seen = multiply_tile(
            x, scratch, address_in_table(qweight, entry), address_in_table(scales, entry + 1),
            address_in_table(zeros, entry + 2), address_in_table(g_idx, entry + 3), source, place < count, tile,
            tl.cdiv(N, BLOCK_N), splits, N, K, groups, 1, FORMAT, BITS, GROUP_SIZE, SPAN, ZERO_OFFSET, ACT_ORDER,
            N_ALIGN, K_ALIGN, BLOCK_N, BLOCK_K, BLOCK_M, NUM_WARPS, ADJACENT, NUM_STAGES, USE_WGMMA, USE_PDL, REGROUP,
            STAGED,
        )
        column, live_column = columns_of(tile, N, 1, FORMAT, BITS, SPAN, N_ALIGN, BLOCK_N)
        width = (N0 + N1 + N2) // N_ALIGN * N_ALIGN
        store_sums(
            total, out, scratch, own_bias, seen, slot, place < count, column, live_column, slots, width, splits,
            has_bias, NUM_WARPS,
        )
