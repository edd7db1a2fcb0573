"""A router in one launch, for a few tokens. A program computes BLOCK_E logits of one row, and the last one chooses.

    logits  = x @ weight.T + bias                           with a NORM, of x / rms(x) * gain * GAIN_FACTOR
    scores  = softmax(logits) or sigmoid(logits)
    ids     = the K largest of scores + correction          within the KEPT best of GROUPS groups of experts
    weights = scores[ids] / their sum * FACTOR * scales[ids]

A SHARED expert comes last in every row, with the id E and the weight 1 or sigmoid(x . shared_gate).
"""


import triton
import triton.language as tl

from ..language.hopper import pdl_hand_over
from ..language.split_k import is_last_to_arrive, peek_counter

_LOWEST = tl.constexpr(-(2**31))


@triton.jit
def ordered(floats: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with NaN on top as in torch. A warp's maximum takes one instruction."""
    bits = floats.to(tl.int32, bitcast=True)
    return tl.where(floats != floats, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))


@triton.jit
def ranks_of(keys: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """0 for the largest key, and K for all but the K largest. Among equals the first wins."""
    place, ranks = tl.arange(0, keys.shape[0]), tl.full(keys.shape, K, tl.int32)
    for rank in tl.static_range(K):
        is_best = place == tl.min(tl.where(keys == tl.max(keys), place, keys.shape[0]))
        ranks, keys = tl.where(is_best, rank, ranks), tl.where(is_best, _LOWEST, keys)
    return ranks


@triton.jit
def in_best_groups(
    merits: tl.tensor, E: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, BY_TWO: tl.constexpr
) -> tl.tensor:
    """A group counts by its best expert, or by the sum of its best two. There are few groups."""
    expert = tl.arange(0, merits.shape[0])
    group, totals = expert // (E // GROUPS), tl.zeros(merits.shape, tl.float32)
    for own in tl.static_range(GROUPS):
        members = tl.where(group == own, merits, -float("inf"))
        total = tl.max(members)
        if BY_TWO:
            total += tl.max(tl.where(expert == tl.argmax(members, 0), -float("inf"), members))
        totals = tl.where(group == own, total, totals)
    is_first = (expert % (E // GROUPS) == 0) & (expert < E)
    ranks, is_kept = ranks_of(tl.where(is_first, ordered(totals), _LOWEST), KEPT), expert < 0
    for rank in tl.static_range(KEPT):
        is_kept |= group == tl.max(tl.where(ranks == rank, group, 0))
    return is_kept


@triton.jit(do_not_specialize=["early"])
def router_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, gain: tl.tensor, correction: tl.tensor, scales: tl.tensor,
    shared_gate: tl.tensor, shown: tl.tensor, weights: tl.tensor, ids: tl.tensor, scratch: tl.tensor, early: tl.tensor,
    HIDDEN: tl.constexpr, E: tl.constexpr, K: tl.constexpr, HAS_BIAS: tl.constexpr, NORM_EPS: tl.constexpr,
    GAIN_FACTOR: tl.constexpr, ROUNDS: tl.constexpr, SIGMOID: tl.constexpr, CORRECTED: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, BY_TWO: tl.constexpr, NORMALIZES: tl.constexpr, FACTOR: tl.constexpr,
    SCALED: tl.constexpr, SHARED: tl.constexpr, SHOWS_SCORES: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_X: tl.constexpr, ALL_E: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    """The grid is (rows, 1, blocks of experts and the shared gate). Scratch holds counters, then each row's logits."""
    row, first, splits = tl.program_id(0), tl.program_id(2) * BLOCK_E, tl.num_programs(2)
    own, column = first + tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_X)[None, :]
    source, is_own = weight + first * HIDDEN, own < E
    if SHARED == "gated":
        if first >= E:
            source, is_own = shared_gate, own == first
    source += tl.arange(0, BLOCK_E)[:, None] * HIDDEN + column
    tile = tl.load(source, mask=is_own[:, None] & (column < HIDDEN), other=0.0)
    pdl_hand_over(USE_PDL, early)

    seen = peek_counter(scratch, splits + 1)  # also for a single program, which counts itself in too
    sums, squares = tl.zeros((BLOCK_E,), tl.float32), 0.0
    for start in tl.static_range(0, HIDDEN, BLOCK_X):
        live = start + column < HIDDEN
        if start > 0:
            tile = tl.load(source + start, mask=is_own[:, None] & live, other=0.0)
        inputs = tl.load(x + row * HIDDEN + start + column, mask=live, other=0.0).to(tl.float32)
        if NORM_EPS > 0:
            squares += tl.sum(inputs * inputs)
            inputs *= tl.load(gain + start + column, mask=live, other=0.0).to(tl.float32)
        sums += tl.sum(tile.to(tl.float32) * inputs, 1)
    if NORM_EPS > 0:
        sums *= tl.rsqrt(squares / HIDDEN + NORM_EPS) * GAIN_FACTOR
    if HAS_BIAS:
        sums += tl.load(bias + own, mask=own < E, other=0.0).to(tl.float32)
    if ROUNDS:  # as the model's own code does, or near ties would part from it more often
        sums = sums.to(x.dtype.element_ty).to(tl.float32)
    logits_at = scratch + tl.cdiv(tl.num_programs(0), 16) * 32 + row * 2 * ALL_E
    tl.store(logits_at + own, sums, mask=is_own)

    counter = scratch.to(tl.pointer_type(tl.int64)) + row
    if is_last_to_arrive(counter, seen, splits):
        expert = tl.arange(0, ALL_E)
        logits = tl.load(logits_at + expert, mask=expert < E, other=-float("inf"), cache_modifier=".cg")
        if SIGMOID:
            scores = tl.sigmoid(logits)
        else:
            scores = tl.exp(logits - tl.max(logits))
            scores /= tl.sum(scores)
        tl.store(shown + row * E + expert, scores if SHOWS_SCORES else logits, mask=expert < E)
        merits = scores if CORRECTED or GROUPS > 1 else logits  # which stay apart where the scores have saturated
        if CORRECTED:
            merits += tl.load(correction + expert, mask=expert < E, other=0.0).to(tl.float32)
        is_open = expert < E
        if GROUPS > 1:
            is_open &= in_best_groups(merits, E, GROUPS, KEPT, BY_TWO)
        ranks = ranks_of(tl.where(is_open, ordered(merits), _LOWEST), K)
        if NORMALIZES:
            scores /= tl.sum(tl.where(ranks < K, scores, 0.0)) + 1e-20
        if SCALED:
            scores *= tl.load(scales + expert, mask=expert < E, other=0.0).to(tl.float32)
        slots = row * (K if SHARED == "" else K + 1)
        tl.store(weights + slots + ranks, scores * FACTOR, mask=ranks < K)
        tl.store(ids + slots + ranks, expert, mask=ranks < K)
        if SHARED != "":
            share = 1.0
            if SHARED == "gated":
                share = tl.sigmoid(tl.load(logits_at + (splits - 1) * BLOCK_E, cache_modifier=".cg"))
            tl.store(weights + slots + K, share)
            tl.store(ids + slots + K, E)
        tl.store(counter, 0)
