"""The matmul kernel over several weights in one launch. It finds them through a table of addresses.

    out[slot] = x[slot // slots_per_row] @ [weight[0, expert] | weight[1, expert] | weight[2, expert]] + biases

The weights side by side are the parts: q, k and v, or gate and up. They have N0, N1 and N2 columns; 0 for none.

With MOE, a slot is one token's choice of one expert: slot = token * top_k + rank. A block is up to BLOCK_M slots of one
expert. The host never learns the routing, so it launches as many blocks as the worst routing needs, and those that get
no slot end at once. Without MOE there is one expert, and a slot is a row of x.
"""

import triton
import triton.language as tl

from ...language.hopper import pdl_wait, prefetch
from ...language.split_k import store_sums
from .matmul import multiply_tile
from .table import bias_in_table, find_part, operand_in_table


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
    "follows_router",
])
def grouped_kernel(
    x: tl.tensor, out: tl.tensor, scratch: tl.tensor, w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor,
    w4: tl.tensor, w5: tl.tensor, bias: tl.tensor, topk_ids: tl.tensor, routing: tl.tensor, slots: tl.tensor,
    splits: tl.tensor, has_bias: tl.tensor, N0: tl.tensor, N1: tl.tensor, N2: tl.tensor, K: tl.tensor,
    groups: tl.tensor, experts: tl.tensor, slots_per_row: tl.tensor, is_sorted: tl.tensor, follows_router: tl.tensor,
    META: tl.constexpr,
) -> None:
    """w0 to `bias` are all the table. With HAS_GAPS, a weight whose entries are 0 is left to another launch.

    Unless it `follows_router`, an earlier product has waited for the routing, and this one may read it at once.
    """
    BLOCK_M: tl.constexpr = META.value.BLOCK_M
    N_ALIGN: tl.constexpr = META.value.N_ALIGN
    place = tl.arange(0, BLOCK_M)[None, :]
    if META.value.LOOP == "diagonal":
        splits = tl.full((), 1, tl.int32)
    if META.value.MOE:
        if META.value.USE_PDL:
            if follows_router != 0 or META.value.LOOP != "preloaded":
                if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:  # it is the next thing to wait for
                    parts = 1 + (N1 > 0).to(tl.int32)
                    prefetch(w0.to(tl.int64), parts * experts * (META.value.OPERANDS + 1) // 2 * 16)
                pdl_wait()  # for the routing
        expert, slot, count = slots_of_block(topk_ids, routing, slots, is_sorted, BLOCK_M)
        source = (slot // slots_per_row).to(tl.int64)
        slot = slot.to(tl.int64)
    else:
        expert, slot, count = 0, tl.program_id(0) * BLOCK_M + place, slots - tl.program_id(0) * BLOCK_M
        source = slot if BLOCK_M == 1 else slot % slots

    part, tile, N, first_column = find_part(tl.program_id(1), N0, N1, N2, META.value.BLOCK_N, N_ALIGN)
    out += first_column
    row = (part * experts + expert) * (META.value.OPERANDS + 1)

    has_work = (count > 0) & (expert >= 0) & (expert < experts)
    if META.value.HAS_GAPS:
        has_work &= tl.load(w0.to(tl.pointer_type(tl.int64)) + row, mask=has_work, other=0) != 0
    if has_work:
        own_bias = bias_in_table(bias, row, META)
        total, seen, column, live_column = multiply_tile(
            x, scratch, operand_in_table(w0, row, 0, META), operand_in_table(w1, row, 1, META),
            operand_in_table(w2, row, 2, META), operand_in_table(w3, row, 3, META), operand_in_table(w4, row, 4, META),
            operand_in_table(w5, row, 5, META), source, place < count, tile, tl.cdiv(N, META.value.BLOCK_N), splits,
            N, K, groups, 1, META,
        )
        width = (N0 + N1 + N2) // N_ALIGN * N_ALIGN
        store_sums(
            total, out, scratch, own_bias, seen, slot, place < count, column, live_column, slots, width, splits,
            has_bias, META.value.NUM_WARPS,
        )
    elif META.value.USE_PDL:  # a launch that ended before the one ahead of it would hide that from the next
        pdl_wait()
