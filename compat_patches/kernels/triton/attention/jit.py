"""Attention for a few new tokens in each sequence, which also appends them to the KV cache.

    q, k         = rotate(norm(q)), rotate(norm(k))                      each step only if asked for
    out[row, h]  = softmax(SCALE * q[row, h] . keys[h // GROUP, t]) @ values[h // GROUP, t]

A row is one of a sequence's TOKENS new tokens. t runs over the tokens up to that one which the window and the padding
mask leave. The kernel reads the lengths and the cache's addresses from a table on the GPU, so one captured launch suits
any cache. table.py gives its entries. A cache has blocks of PAGE tokens, or, if PAGE is 0, one block for each sequence.

The grid is (rows * KV_HEADS, blocks of a group's query heads, splits of the context). As many splits work as the length
repays. Each keeps its largest score m_i, its sum of exponentials l_i and its weighted values acc, and the last to
arrive merges them in a fixed order (flash-decoding).

One launch both APPENDS and ATTENDS if TOKENS is 1. More tokens must see each other, so they take a launch for each job.
"""

import triton
import triton.language as tl

from ..language.hopper import pdl_hand_over, prefetch
from ..language.split_k import is_last_to_arrive, peek_counter, tile_counter
from ..language.tile_ops import INTERPRETED, address_in_table

MASKED_SCORE = tl.constexpr(-1e30)  # unlike -inf, it may be subtracted from itself
HEADER, PER_SEQUENCE = tl.constexpr(5), tl.constexpr(3)  # numbers in the table


@triton.jit
def load_heads(
    heads: tl.tensor, live: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, DK: tl.constexpr,
    BLOCK_DK: tl.constexpr, ROTARY: tl.constexpr, NORM: tl.constexpr, NORM_EPS: tl.constexpr, NORM_OFFSET: tl.constexpr,
) -> tl.tensor:
    """Queries or keys from [n, 1] pointers, after their norm and after rotating their first ROTARY elements."""
    d = tl.arange(0, BLOCK_DK)[None, :]
    x = tl.load(heads + d, mask=live & (d < DK), other=0.0).to(tl.float32)
    if NORM:
        factor = tl.rsqrt(tl.sum(x * x, 1) / DK + NORM_EPS)[:, None]
        x *= factor * (tl.load(weight + d, mask=d < DK, other=0.0).to(tl.float32) + NORM_OFFSET)
    if ROTARY > 0:
        turns, partner = d < ROTARY, (d + ROTARY // 2) % ROTARY
        y = tl.load(heads + partner, mask=live & turns, other=0.0).to(tl.float32)
        if NORM:
            y *= factor * (tl.load(weight + partner).to(tl.float32) + NORM_OFFSET)
        x *= tl.load(cos + d, mask=turns, other=1.0).to(tl.float32)
        x += tl.where(d < ROTARY // 2, -y, y) * tl.load(sin + d, mask=turns, other=0.0).to(tl.float32)
    return x.to(heads.dtype.element_ty)


@triton.jit
def scaled(products: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    scores = products * SCALE
    if SOFTCAP > 0:  # SOFTCAP * tanh(scores / SOFTCAP)
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
    return scores


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # its bf16 dot is silently wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:
        result = tl.dot(a, b, input_precision="ieee")
    else:
        result = tl.dot(a, b)
    return result


@triton.jit
def slot_of(
    t: tl.tensor, live: tl.tensor, blocks: tl.tensor, KV_HEADS: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """Where tokens are among one head's keys or values."""
    if PAGE > 0:
        t = tl.load(blocks + t // PAGE, mask=live, other=0) * (KV_HEADS * PAGE) + t % PAGE
    return t


@triton.jit(do_not_specialize=["entry", "rotary_stride"])
def attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, scratch: tl.tensor, table: tl.tensor, cos: tl.tensor,
    sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, sinks: tl.tensor, entry: tl.tensor,
    rotary_stride: tl.tensor, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, PAGE: tl.constexpr, APPENDS: tl.constexpr, ATTENDS: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr,
    SINKS: tl.constexpr, ROTARY: tl.constexpr, NORM: tl.constexpr, NORM_EPS: tl.constexpr, NORM_OFFSET: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_DK: tl.constexpr, BLOCK_DV: tl.constexpr, BLOCK_T: tl.constexpr,
    SHORTEST: tl.constexpr, MAX_SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    """BLOCK_H query heads of a group share a program. The tensor cores take 16, so the rest of those are idle."""
    row, kv_head, split = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS, tl.program_id(2)
    sequence, token = row // TOKENS, row % TOKENS

    # No kernel writes the table, so it may be read ahead of the wait.
    numbers = table.to(tl.pointer_type(tl.int64))
    own = numbers + HEADER + sequence * PER_SEQUENCE
    is_real = token < tl.load(own + 1).to(tl.int32)  # any other row pads the batch, and attends to itself alone
    position = tl.where(is_real, tl.load(own).to(tl.int32) + token, 0)
    first_kept, window = tl.load(numbers + entry + 3).to(tl.int32), tl.load(numbers + entry + 4).to(tl.int32)
    mask_stride = tl.load(numbers + 2)
    visible_at = address_in_table(table.to(tl.pointer_type(tl.int8)), 1) + sequence * mask_stride
    blocks = address_in_table(numbers, 3) + sequence * tl.load(numbers + 4)
    if PAGE > 0:
        origin = kv_head * PAGE
    else:
        origin = (tl.load(own + 2) * KV_HEADS + kv_head) * tl.load(numbers + entry + 2) - first_kept
    keys, values = address_in_table(table, entry) + origin * DK, address_in_table(table, entry + 1) + origin * DV
    oldest = tl.maximum(first_kept, position - window + 1)
    each = tl.maximum(tl.cdiv(tl.cdiv(position - oldest, tl.num_programs(2)), BLOCK_T) * BLOCK_T, SHORTEST)
    splits = tl.maximum(tl.cdiv(position - oldest, each), 1)
    start = oldest + split * each
    stop = tl.minimum(start + each, position)
    if USE_PDL and (ATTENDS and PAGE == 0):
        if start < stop:
            BYTES: tl.constexpr = table.dtype.element_ty.primitive_bitwidth // 8
            ahead = tl.minimum(stop - start, 2 * BLOCK_T) * BYTES
            prefetch((keys + start * DK).to(tl.int64), ahead * DK)
            prefetch((values + start * DV).to(tl.int64), ahead * DV)
    pdl_hand_over(USE_PDL)

    if split < splits:
        seen = peek_counter(scratch, splits)
        head, dk, dv = tl.arange(0, 16)[:, None], tl.arange(0, BLOCK_DK)[None, :], tl.arange(0, BLOCK_DV)[None, :]
        first_head, heads = kv_head * GROUP + tl.program_id(1) * BLOCK_H, GROUP - tl.program_id(1) * BLOCK_H
        cos, sin, one = cos + row * rotary_stride, sin + row * rotary_stride, tl.zeros((1, 1), tl.int32)
        query = load_heads(
            q + row * Q_STRIDE + (first_head + head) * DK, head < heads, q_weight, cos, sin, DK, BLOCK_DK, ROTARY,
            NORM, NORM_EPS, NORM_OFFSET,
        )
        key = load_heads(
            k + row * K_STRIDE + kv_head * DK + one, one == 0, k_weight, cos, sin, DK, BLOCK_DK, ROTARY, NORM,
            NORM_EPS, NORM_OFFSET,
        )
        value = tl.load(v + row * V_STRIDE + kv_head * DV + dv, mask=dv < DV, other=0.0)
        if APPENDS:
            appends = is_real & (split == 0) & (tl.program_id(1) == 0)
            new_slot = slot_of(position, appends, blocks, KV_HEADS, PAGE)
            tl.store(keys + new_slot * DK + dk, key, mask=appends & (dk < DK))
            tl.store(values + new_slot * DV + dv, value, mask=appends & (dv < DV))

        if ATTENDS:
            # The first split starts from the new token, and from the head's sink: a score that has no value.
            sees_itself = tl.load(visible_at + position, mask=is_real & (mask_stride > 0), other=1) != 0
            score = scaled(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), SCALE, SOFTCAP)[:, None]
            score = tl.where(sees_itself, score, MASKED_SCORE)
            sink = tl.full((16, 1), MASKED_SCORE, tl.float32)
            if SINKS:
                sink = tl.load(sinks + first_head + head, mask=head < heads, other=0.0).to(tl.float32)
            m_i, counts = tl.maximum(score, sink), (split == 0).to(tl.float32)
            l_i = (tl.exp(score - m_i) + tl.exp(sink - m_i)) * counts
            acc = tl.exp(score - m_i) * counts * value.to(tl.float32)
            m_i = tl.where(split == 0, m_i, MASKED_SCORE)

            for first in range(start, stop, BLOCK_T):
                t = first + tl.arange(0, BLOCK_T)
                slot = slot_of(t, t < stop, blocks, KV_HEADS, PAGE)[:, None]
                past_keys = tl.load(keys + slot * DK + dk, mask=(t < stop)[:, None] & (dk < DK), other=0.0)
                past_values = tl.load(values + slot * DV + dv, mask=(t < stop)[:, None] & (dv < DV), other=0.0)
                unmasked = tl.load(visible_at + t, mask=(t < stop) & (mask_stride > 0), other=1) != 0
                visible = (unmasked & (t < stop))[None, :]
                scores = tl.where(visible, scaled(product(query, tl.trans(past_keys)), SCALE, SOFTCAP), MASKED_SCORE)
                m_ij = tl.maximum(m_i, tl.max(scores, 1)[:, None])
                p, alpha = tl.where(visible, tl.exp(scores - m_ij), 0.0), tl.exp(m_i - m_ij)
                acc = acc * alpha + product(p.to(past_values.dtype), past_values)
                m_i, l_i = m_ij, l_i * alpha + tl.sum(p, 1)[:, None]

            out += (row * KV_HEADS * GROUP + first_head) * DV
            if splits == 1:
                tl.store(out + head * DV + dv, acc / l_i, mask=(head < heads) & (dv < DV))
            else:
                merge_splits(m_i, l_i, acc, out, scratch, seen, splits, heads, DV, BLOCK_H, MAX_SPLITS)


@triton.jit
def merge_splits(
    m_i: tl.tensor, l_i: tl.tensor, acc: tl.tensor, out: tl.tensor, scratch: tl.tensor, seen: tl.tensor,
    splits: tl.tensor, heads: tl.tensor, DV: tl.constexpr, BLOCK_H: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:
    """Scratch holds the counters, padded to 128 bytes, then a record for each split and head: acc, m_i and l_i."""
    BLOCK_DV: tl.constexpr = acc.shape[1]
    RECORD: tl.constexpr = BLOCK_DV + 4
    records = scratch + tl.cdiv(tl.num_programs(0) * tl.num_programs(1), 16) * 32
    records += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * tl.num_programs(2) * BLOCK_H * RECORD
    row, dv = tl.arange(0, 16)[:, None], tl.arange(0, BLOCK_DV)[None, :]
    own = records + (tl.program_id(2) * BLOCK_H + row) * RECORD
    tl.store(own + dv, acc, mask=row < BLOCK_H)
    tl.store(own + BLOCK_DV, m_i, mask=row < BLOCK_H)
    tl.store(own + BLOCK_DV + 1, l_i, mask=row < BLOCK_H)

    counter = tile_counter(scratch)
    if is_last_to_arrive(counter, seen, splits):
        head, every = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, MAX_SPLITS)[None, :]
        figures = records + (every * BLOCK_H + head) * RECORD + BLOCK_DV
        maxima = tl.load(figures, mask=every < splits, other=MASKED_SCORE, cache_modifier=".cg")
        sums = tl.load(figures + 1, mask=every < splits, other=0.0, cache_modifier=".cg")
        highest = tl.max(maxima, 1)[:, None]
        merged = tl.zeros((BLOCK_H, BLOCK_DV), tl.float32)
        for first in range(0, splits, 8):
            for i in tl.static_range(8):  # unrolled, so that the loads wait together
                record, exists = records + ((first + i) * BLOCK_H + head) * RECORD, head * 0 + first + i < splits
                its_m = tl.load(record + BLOCK_DV, mask=exists, other=MASKED_SCORE, cache_modifier=".cg")
                merged += tl.exp(its_m - highest) * tl.load(record + dv, mask=exists, other=0.0, cache_modifier=".cg")
        merged /= tl.sum(sums * tl.exp(maxima - highest), 1)[:, None]
        tl.store(out + head * DV + dv, merged, mask=(head < heads) & (dv < DV))
        tl.store(counter, 0)
