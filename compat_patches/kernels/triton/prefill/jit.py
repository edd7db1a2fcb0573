"""Attention for a prompt, in two launches: one appends its keys and values to the KV cache, and one attends.

    q, k         = rotate(norm(q)), rotate(norm(k))                      each step only if asked for
    out[row, h]  = softmax(SCALE * q[row, h] . keys[h // GROUP, t]) @ values[h // GROUP, t]

That is what ../attention computes, from the same table. There a program takes one token and a group of heads. Here it
takes BLOCK_M tokens of one head (FlashAttention), and `tokens`, the rows of each sequence, needs no variant of its own.
"""

import triton
import triton.language as tl

from ..attention.heads import load_heads
from ..attention.jit import HEADER, PER_SEQUENCE
from ..attention.softmax import MASKED_SCORE, scaled, slot_of
from ..language.tile_ops import address_in_table, product

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def cache_of(
    table: tl.tensor,
    entry: tl.tensor,
    sequence: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    PAGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One head's keys and values, and the sequence's blocks, its length and its number of new tokens."""
    numbers = table.to(tl.pointer_type(tl.int64))
    own = numbers + HEADER + sequence * PER_SEQUENCE
    if PAGE > 0:
        origin = kv_head * PAGE
    else:
        origin = (tl.load(own + 2) * KV_HEADS + kv_head) * tl.load(numbers + entry + 2) - tl.load(numbers + entry + 3)
    keys, values = address_in_table(table, entry) + origin * DK, address_in_table(table, entry + 1) + origin * DV
    blocks = address_in_table(numbers, 3) + sequence * tl.load(numbers + 4)
    return keys, values, blocks, tl.load(own).to(tl.int32), tl.load(own + 1).to(tl.int32)


@triton.jit(do_not_specialize=["entry", "rotary_stride", "tokens"])
def append_kernel(
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    entry: tl.tensor,
    rotary_stride: tl.tensor,
    tokens: tl.tensor,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    V_NORM: tl.constexpr,
    ROTARY: tl.constexpr,
    TABLES: tl.constexpr,
    READS_PAIRS: tl.constexpr,
    WRITES_PAIRS: tl.constexpr,
    NORM: tl.constexpr,
    NORM_EPS: tl.constexpr,
    NORM_OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_DK: tl.constexpr,
    BLOCK_DV: tl.constexpr,
) -> None:
    """The grid is (KV_HEADS, blocks of tokens, sequences)."""
    kv_head, sequence = tl.program_id(0), tl.program_id(2)
    keys, values, blocks, length, count = cache_of(table, entry, sequence, kv_head, KV_HEADS, DK, DV, PAGE)
    token = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    row, live = (sequence * tokens + tl.minimum(token, tokens - 1)).to(tl.int64), token < count
    cos, sin = cos + row * rotary_stride, sin + row * rotary_stride
    key = load_heads(
        k + row * K_STRIDE + kv_head * DK, live, weight, cos, sin, DK, BLOCK_DK, NORM, NORM_EPS, NORM_OFFSET, ROTARY,
        TABLES, READS_PAIRS, WRITES_PAIRS,
    )
    value = load_heads(
        v + row * V_STRIDE + kv_head * DV, live, weight, cos, sin, DV, BLOCK_DV, V_NORM, NORM_EPS, NORM_OFFSET, 0,
        TABLES, READS_PAIRS, WRITES_PAIRS,
    )
    dk, dv = tl.arange(0, BLOCK_DK)[None, :], tl.arange(0, BLOCK_DV)[None, :]
    slot = slot_of(length + token, live, blocks, KV_HEADS, PAGE)
    tl.store(keys + slot * DK + dk, key, mask=live & (dk < DK))
    tl.store(values + slot * DV + dv, value, mask=live & (dv < DV))


@triton.jit
def take_tile(
    m_i: tl.tensor,
    l_i: tl.tensor,
    acc: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    visible_at: tl.tensor,
    has_mask: tl.tensor,
    t: tl.tensor,
    position: tl.tensor,
    stop: tl.tensor,
    window: tl.tensor,
    IS_EDGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    PAGE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Adds the tokens t to the running softmax, in base 2. Unless IS_EDGE, every query sees them all.

    While a query has seen only padding, that gets weights of 1. Its first real score wipes them out.
    """
    dk, dv = tl.arange(0, query.shape[1])[None, :], tl.arange(0, acc.shape[1])[None, :]
    live = t < stop if IS_EDGE else tl.full(t.shape, True, tl.int1)
    slot = slot_of(t, live, blocks, KV_HEADS, PAGE)[:, None]
    past_keys = tl.load(keys + slot * DK + dk, mask=live[:, None] & (dk < DK), other=0.0)
    past_values = tl.load(values + slot * DV + dv, mask=live[:, None] & (dv < DV), other=0.0)
    products = product(query, tl.trans(past_keys))
    if IS_EDGE or (SOFTCAP > 0 or SCALE <= 0):
        scores = scaled(products, SCALE, SOFTCAP) * LOG2_E
        if IS_EDGE:
            age, unmasked = position[:, None] - t[None, :], tl.load(visible_at + t, mask=live & has_mask, other=1) != 0
            scores = tl.where((age >= 0) & (age < window) & unmasked[None, :], scores, MASKED_SCORE)
        m_ij = tl.maximum(m_i, tl.max(scores, 1))
        p = tl.exp2(scores - m_ij[:, None])
    else:  # one multiply-add for each score
        m_ij = tl.maximum(m_i, tl.max(products, 1) * (SCALE * LOG2_E))
        p = tl.exp2(products * (SCALE * LOG2_E) - m_ij[:, None])
    alpha = tl.exp2(m_i - m_ij)
    return m_ij, l_i * alpha + tl.sum(p, 1), acc * alpha[:, None] + product(p.to(past_values.dtype), past_values)


@triton.jit
def end_of_padding(visible_at: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The position after the last masked token from `start` to `stop`, or `start`."""
    ends = tl.zeros((1024,), tl.int32) + start
    for first in range(start, stop, 1024):
        t = first + tl.arange(0, 1024)
        ends = tl.where(tl.load(visible_at + t, mask=t < stop, other=1) == 0, t + 1, ends)
    return tl.max(ends)


@triton.jit(do_not_specialize=["entry", "rotary_stride", "tokens"])
def prefill_kernel(
    q: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    sinks: tl.tensor,
    entry: tl.tensor,
    rotary_stride: tl.tensor,
    tokens: tl.tensor,
    Q_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SINKS: tl.constexpr,
    ROTARY: tl.constexpr,
    TABLES: tl.constexpr,
    READS_PAIRS: tl.constexpr,
    WRITES_PAIRS: tl.constexpr,
    NORM: tl.constexpr,
    NORM_EPS: tl.constexpr,
    NORM_OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_DK: tl.constexpr,
    BLOCK_DV: tl.constexpr,
) -> None:
    """The grid is (heads, blocks of tokens, sequences). A row that pads the batch, or sees no token, gets zeros."""
    head, sequence = tl.program_id(0), tl.program_id(2)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M  # the last tokens take longest, so they start first
    keys, values, blocks, length, count = cache_of(table, entry, sequence, head // GROUP, KV_HEADS, DK, DV, PAGE)
    numbers = table.to(tl.pointer_type(tl.int64))
    first_kept, window = tl.load(numbers + entry + 3).to(tl.int32), tl.load(numbers + entry + 4).to(tl.int32)
    mask_stride = tl.load(numbers + 2)
    visible_at = address_in_table(table.to(tl.pointer_type(tl.int8)), 1) + sequence * mask_stride

    token = first + tl.arange(0, BLOCK_M)
    row, live = (sequence * tokens + tl.minimum(token, tokens - 1)).to(tl.int64)[:, None], (token < count)[:, None]
    query = load_heads(
        q + row * Q_STRIDE + head * DK, live, weight, cos + row * rotary_stride, sin + row * rotary_stride, DK,
        BLOCK_DK, NORM, NORM_EPS, NORM_OFFSET, ROTARY, TABLES, READS_PAIRS, WRITES_PAIRS,
    )
    m_i, l_i = tl.full((BLOCK_M,), MASKED_SCORE, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    if SINKS:  # a score that has no value
        m_i, l_i = l_i + tl.load(sinks + head).to(tl.float32) * LOG2_E, l_i + 1
    acc = tl.zeros((BLOCK_M, BLOCK_DV), tl.float32)

    # The tiles in order: those with padding or on the window's edge, the inner ones, and those on the diagonal.
    start = tl.maximum(first_kept, length + first - window + 1)
    stop = tl.where(first < count, length + tl.minimum(first + BLOCK_M, count), start)
    tiles = tl.cdiv(stop - start, BLOCK_T)
    seen_by_all = tl.maximum(end_of_padding(visible_at, start, tl.where(mask_stride > 0, stop, start)), stop - window)
    outer = tl.minimum(tl.cdiv(seen_by_all - start, BLOCK_T), tiles)
    inner = tl.maximum(tl.minimum((length + first + 1 - start) // BLOCK_T, tiles) - outer, 0)
    t = start + tl.arange(0, BLOCK_T)
    for tile in range(outer, outer + inner):
        m_i, l_i, acc = take_tile(
            m_i,
            l_i,
            acc,
            query,
            keys,
            values,
            blocks,
            visible_at,
            mask_stride > 0,
            t + tile * BLOCK_T,
            length + token,
            stop,
            window,
            False,
            KV_HEADS,
            DK,
            DV,
            PAGE,
            SCALE,
            SOFTCAP,
        )
    for edge in range(tiles - inner):
        m_i, l_i, acc = take_tile(
            m_i,
            l_i,
            acc,
            query,
            keys,
            values,
            blocks,
            visible_at,
            mask_stride > 0,
            t + tl.where(edge < outer, edge, edge + inner) * BLOCK_T,
            length + token,
            stop,
            window,
            True,
            KV_HEADS,
            DK,
            DV,
            PAGE,
            SCALE,
            SOFTCAP,
        )
    result = tl.where(live & (m_i > MASKED_SCORE / 2)[:, None], acc / tl.maximum(l_i, 1e-30)[:, None], 0.0)
    dv = tl.arange(0, BLOCK_DV)[None, :]
    tl.store(out + (row * (KV_HEADS * GROUP) + head) * DV + dv, result, mask=(token < tokens)[:, None] & (dv < DV))
