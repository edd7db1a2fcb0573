"""The small kernels of an MoE block, which sort the slots by expert and add up their results. See grouped.py."""

import triton
import triton.language as tl

from ..language.hopper import pdl_hand_over


@triton.jit(do_not_specialize=["slots", "experts", "rows"])
def route_kernel(
    topk_ids: tl.tensor, routing: tl.tensor, slots: tl.tensor, experts: tl.tensor, rows: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """Fills `routing` with the slots sorted by expert, then (expert, first, count) for slots // rows + experts blocks.

    Each program takes one expert. It needs no other's result: it counts the slots of the experts before it.
    """
    expert, lane = tl.program_id(0), tl.arange(0, CHUNK)
    first = 0
    for start in range(0, slots, CHUNK):
        choice = tl.load(topk_ids + start + lane, mask=start + lane < slots, other=-1)
        first += tl.sum(((choice >= 0) & (choice < expert)).to(tl.int32))
    end = first
    for start in range(0, slots, CHUNK):
        mine = (tl.load(topk_ids + start + lane, mask=start + lane < slots, other=-1) == expert).to(tl.int32)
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


@triton.jit(do_not_specialize=["top_k", "experts", "N"])
def combine_kernel(
    results: tl.tensor, out: tl.tensor, topk_ids: tl.tensor, topk_weights: tl.tensor, top_k: tl.tensor,
    experts: tl.tensor, N: tl.tensor, N_ALIGN: tl.constexpr, RANKS: tl.constexpr, BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """out[token, :N] = sum over rank of topk_weights[token, rank] * results[token * top_k + rank, :N].

    A slot whose id names no expert adds nothing.
    """
    pdl_hand_over(USE_PDL)
    N = N // N_ALIGN * N_ALIGN
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_N,), tl.float32)
    for first in range(0, top_k, RANKS):
        for i in tl.static_range(RANKS):  # unrolled, so that the loads wait together
            slot = token * top_k + first + i
            expert = tl.load(topk_ids + slot, mask=first + i < top_k, other=-1)
            live = (expert >= 0) & (expert < experts)
            result = tl.load(results + slot * N + column, mask=live & (column < N), other=0.0)
            total += result.to(tl.float32) * tl.load(topk_weights + slot, mask=live, other=0.0).to(tl.float32)
    tl.store(out + token * N + column, total, mask=column < N)
