"""The fused kernel over all the experts of a block at once, and the small kernels around it.

A slot is one token's choice of one expert: slot = token * top_k + rank. A block is up to ROWS slots
of one expert. The host never learns the routing, so it launches as many blocks as the worst routing
needs, and those that get no slot end at once.
"""

import triton
import triton.language as tl

from .matmul import multiply_tile


@triton.jit(do_not_specialize=["slots", "experts", "rows"])
def route_kernel(
    chosen: tl.tensor, routing: tl.tensor, slots: tl.tensor, experts: tl.tensor, rows: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """Fills `routing` with the slots sorted by expert, then (expert, first, count) for slots // rows + experts blocks.

    Each program serves one expert. It needs no other's result: it counts the slots of the experts before it.
    """
    expert, lane = tl.program_id(0), tl.arange(0, CHUNK)
    first = 0
    for start in range(0, slots, CHUNK):
        choice = tl.load(chosen + start + lane, mask=start + lane < slots, other=-1)
        first += tl.sum(((choice >= 0) & (choice < expert)).to(tl.int32))
    end = first
    for start in range(0, slots, CHUNK):
        mine = (tl.load(chosen + start + lane, mask=start + lane < slots, other=-1) == expert).to(tl.int32)
        tl.store(routing + end + tl.cumsum(mine, 0) - 1, start + lane, mask=mine != 0)
        end += tl.sum(mine)

    # One spare block for each expert pays for its last, partly filled one.
    blocks = routing + slots + 3 * (first // rows + expert)
    owned = tl.where(expert == experts - 1, slots, end) // rows - first // rows + 1
    for start in range(0, owned, CHUNK):
        block = start + lane
        tl.store(blocks + 3 * block, expert, mask=block < owned)
        tl.store(blocks + 3 * block + 1, first + block * rows, mask=block < owned)
        tl.store(blocks + 3 * block + 2, end - first - block * rows, mask=block < owned)


@triton.jit
def follow(table: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """An entry is a tensor's distance from the table, in units of 16 bytes: so the compiler knows its alignment."""
    distance = tl.load(table.to(tl.pointer_type(tl.int64)) + entry)
    return table + distance * (128 // table.dtype.element_ty.primitive_bitwidth)


@triton.jit(
    do_not_specialize=["slots", "experts", "parts", "sharing", "routed", "splits", "has_bias", "N", "K", "groups"]
)
def grouped_kernel(
    x: tl.tensor, out: tl.tensor, scratch: tl.tensor, chosen: tl.tensor, routing: tl.tensor, qweight: tl.tensor,
    scales: tl.tensor, zeros: tl.tensor, g_idx: tl.tensor, bias: tl.tensor, slots: tl.tensor, experts: tl.tensor,
    parts: tl.tensor, sharing: tl.tensor, routed: tl.tensor, splits: tl.tensor, has_bias: tl.tensor, N: tl.tensor,
    K: tl.tensor, groups: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    SPAN: tl.constexpr, ZERO_OFFSET: tl.constexpr, ACT_ORDER: tl.constexpr, N_ALIGN: tl.constexpr,
    K_ALIGN: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr,
    ADJACENT: tl.constexpr, STAGES: tl.constexpr, ASYNC_PRODUCTS: tl.constexpr, OVERLAP: tl.constexpr,
    REGROUP: tl.constexpr,
) -> None:
    """out[part, slot] = x[slot // sharing] @ the weight of that part of the slot's expert.

    The five weight arguments are one table of [parts, experts, 5] entries, under each tensor's type.
    Unless `routed`, each slot is a block of its own, and `routing` is not read.
    """
    part, block = tl.program_id(0) % parts, tl.program_id(0) // parts
    described = routing + slots + 3 * block
    choice = tl.load(chosen + block, mask=routed == 0, other=0)
    expert = choice + tl.load(described, mask=routed != 0, other=0)
    first = tl.load(described + 1, mask=routed != 0, other=0)
    count = tl.load(described + 2, mask=routed != 0, other=1)
    if (count > 0) & (expert >= 0) & (expert < experts):
        place = tl.arange(0, ROWS)[None, :]
        slot = tl.load(routing + first + place % count, mask=routed != 0, other=block)
        entry = (part * experts + expert) * 5
        multiply_tile(
            x, out, scratch, follow(qweight, entry), follow(scales, entry + 1), follow(zeros, entry + 2),
            follow(g_idx, entry + 3), follow(bias, entry + 4), (slot // sharing).to(tl.int64),
            (part * slots + slot).to(tl.int64), place < count, parts * slots, splits, has_bias, N, K, groups, 1, FORMAT,
            BITS, GROUP, SPAN, ZERO_OFFSET, ACT_ORDER, N_ALIGN, K_ALIGN, COLUMNS, DEPTH, ROWS, WARPS, ADJACENT, STAGES,
            ASYNC_PRODUCTS, OVERLAP, REGROUP,
        )


@triton.jit(do_not_specialize=["slots", "N"])
def silu_kernel(both: tl.tensor, slots: tl.tensor, N: tl.tensor, N_ALIGN: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Of [gate, up] results, replaces the first by silu(gate) * up."""
    N = N // N_ALIGN * N_ALIGN
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gates = both + tl.program_id(0).to(tl.int64) * N + column
    gate = tl.load(gates, mask=column < N).to(tl.float32)
    up = tl.load(gates + slots.to(tl.int64) * N, mask=column < N).to(tl.float32)
    tl.store(gates, gate * tl.sigmoid(gate) * up, mask=column < N)


@triton.jit(do_not_specialize=["top_k", "experts", "N"])
def combine_kernel(
    results: tl.tensor, out: tl.tensor, chosen: tl.tensor, shares: tl.tensor, top_k: tl.tensor, experts: tl.tensor,
    N: tl.tensor, N_ALIGN: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    """out[token] = the sum of its slots' results times their shares. A slot that chose no expert adds nothing."""
    N = N // N_ALIGN * N_ALIGN
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, top_k, RANKS):
        for i in tl.static_range(RANKS):  # unrolled, so that the loads wait together
            slot = token * top_k + first + i
            expert = tl.load(chosen + slot, mask=first + i < top_k, other=-1)
            live = (expert >= 0) & (expert < experts)
            result = tl.load(results + slot * N + column, mask=live & (column < N), other=0.0)
            total += result.to(tl.float32) * tl.load(shares + slot, mask=live, other=0.0).to(tl.float32)
    tl.store(out + token * N + column, total, mask=column < N)
