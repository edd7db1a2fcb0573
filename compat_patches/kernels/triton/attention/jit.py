"""Attention for one new token in each sequence, which also appends that token to the cache.

    q, k       = rotate(norm(q)), rotate(norm(k))                      each step only if asked for
    out[b, h]  = softmax(SCALE * q[b, h] . keys[b, h // GROUP, t]) @ values[b, h // GROUP, t]

t runs over the tokens that the window and the padding mask leave, the new one included. The kernel reads the cache's
length and addresses from a table on the GPU, so one captured launch suits any length. `KvTable` gives its entries.

The grid is (sequences * KV_HEADS, blocks of a group's query heads, splits of the context). As many splits work as the
length repays. Each keeps its largest score, its sum of exponentials and its weighted values, and the last to arrive
merges them in a fixed order (flash-decoding).
"""

import triton
import triton.language as tl

from ..language.half2 import INTERPRETED
from ..language.hopper import pdl_hand_over, prefetch
from ..language.split_k import is_last_to_arrive, peek_counter, tile_counter
from ..language.tile_ops import address_in_table

HIDDEN = tl.constexpr(-1e30)  # a score that counts for nothing, and unlike -inf may be subtracted from itself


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


@triton.jit(do_not_specialize=["entry", "rotary_stride"])
def decode_attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, scratch: tl.tensor, table: tl.tensor, cos: tl.tensor,
    sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, sinks: tl.tensor, entry: tl.tensor,
    rotary_stride: tl.tensor, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr, SINKS: tl.constexpr, ROTARY: tl.constexpr, NORM: tl.constexpr, NORM_EPS: tl.constexpr,
    NORM_OFFSET: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_DK: tl.constexpr, BLOCK_DV: tl.constexpr,
    BLOCK_T: tl.constexpr, SHORTEST: tl.constexpr, MOST_SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    """BLOCK_H query heads of a group share a program. The tensor cores take 16, so the rest of those are idle."""
    pair, split = tl.program_id(0), tl.program_id(2)
    sequence, kv_head = pair // KV_HEADS, pair % KV_HEADS

    # No kernel of this step writes the table or the past tokens, so they may be read ahead of the wait.
    numbers = table.to(tl.pointer_type(tl.int64))
    position, capacity = tl.load(numbers).to(tl.int32), tl.load(numbers + entry + 2)
    first_kept, window = tl.load(numbers + entry + 3).to(tl.int32), tl.load(numbers + entry + 4).to(tl.int32)
    unpadded = address_in_table(table.to(tl.pointer_type(tl.int8)), 1) + sequence * tl.load(numbers + 2)
    keys = address_in_table(table, entry) + (pair * capacity - first_kept) * DK
    values = address_in_table(table, entry + 1) + (pair * capacity - first_kept) * DV
    oldest = tl.maximum(first_kept, position - window + 1)
    each = tl.maximum(tl.cdiv(tl.cdiv(position - oldest, tl.num_programs(2)), BLOCK_T) * BLOCK_T, SHORTEST)
    splits = tl.maximum(tl.cdiv(position - oldest, each), 1)
    start = oldest + split * each
    stop = tl.minimum(start + each, position)
    if USE_PDL:
        if start < stop:
            BYTES: tl.constexpr = table.dtype.element_ty.primitive_bitwidth // 8
            ahead = tl.minimum(stop - start, 2 * BLOCK_T) * BYTES
            prefetch((keys + start * DK).to(tl.int64), ahead * DK)
            prefetch((values + start * DV).to(tl.int64), ahead * DV)
    pdl_hand_over(USE_PDL)

    if split < splits:
        seen = peek_counter(scratch, splits)
        row, dk, dv = tl.arange(0, 16)[:, None], tl.arange(0, BLOCK_DK)[None, :], tl.arange(0, BLOCK_DV)[None, :]
        first_head, heads = kv_head * GROUP + tl.program_id(1) * BLOCK_H, GROUP - tl.program_id(1) * BLOCK_H
        cos, sin, one = cos + sequence * rotary_stride, sin + sequence * rotary_stride, tl.zeros((1, 1), tl.int32)
        query = load_heads(
            q + sequence * Q_STRIDE + (first_head + row) * DK, row < heads, q_weight, cos, sin, DK, BLOCK_DK, ROTARY,
            NORM, NORM_EPS, NORM_OFFSET,
        )
        key = load_heads(
            k + sequence * K_STRIDE + kv_head * DK + one, one == 0, k_weight, cos, sin, DK, BLOCK_DK, ROTARY, NORM,
            NORM_EPS, NORM_OFFSET,
        )
        value = tl.load(v + sequence * V_STRIDE + kv_head * DV + dv, mask=dv < DV, other=0.0)
        appends = (split == 0) & (tl.program_id(1) == 0)
        tl.store(keys + position * DK + dk, key, mask=appends & (dk < DK))
        tl.store(values + position * DV + dv, value, mask=appends & (dv < DV))

        # The first split starts from the new token, and from the head's sink: a score that has no value.
        own = scaled(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), SCALE, SOFTCAP)[:, None]
        sink = tl.full((16, 1), HIDDEN, tl.float32)
        if SINKS:
            sink = tl.load(sinks + first_head + row, mask=row < heads, other=0.0).to(tl.float32)
        top, counts = tl.maximum(own, sink), (split == 0).to(tl.float32)
        mass = (tl.exp(own - top) + tl.exp(sink - top)) * counts
        total = tl.exp(own - top) * counts * value.to(tl.float32)
        top = tl.where(split == 0, top, HIDDEN)

        for block in range(start, stop, BLOCK_T):
            t = block + tl.arange(0, BLOCK_T)
            past_keys = tl.load(keys + t[:, None] * DK + dk, mask=(t < stop)[:, None] & (dk < DK), other=0.0)
            past_values = tl.load(values + t[:, None] * DV + dv, mask=(t < stop)[:, None] & (dv < DV), other=0.0)
            visible = (tl.load(unpadded + t, mask=t < stop, other=0) != 0)[None, :]
            scores = tl.where(visible, scaled(product(query, tl.trans(past_keys)), SCALE, SOFTCAP), HIDDEN)
            new_top = tl.maximum(top, tl.max(scores, 1)[:, None])
            weights, fade = tl.where(visible, tl.exp(scores - new_top), 0.0), tl.exp(top - new_top)
            total = total * fade + product(weights.to(past_values.dtype), past_values)
            top, mass = new_top, mass * fade + tl.sum(weights, 1)[:, None]

        out += (sequence * KV_HEADS * GROUP + first_head) * DV
        if splits == 1:
            tl.store(out + row * DV + dv, total / mass, mask=(row < heads) & (dv < DV))
        else:
            merge_splits(top, mass, total, out, scratch, seen, splits, heads, DV, BLOCK_H, MOST_SPLITS)


@triton.jit
def merge_splits(
    top: tl.tensor, mass: tl.tensor, total: tl.tensor, out: tl.tensor, scratch: tl.tensor, seen: tl.tensor,
    splits: tl.tensor, heads: tl.tensor, DV: tl.constexpr, BLOCK_H: tl.constexpr, MOST_SPLITS: tl.constexpr,
) -> None:
    """Scratch holds the counters, padded to 128 bytes, then a record for each split and head: total, top and mass."""
    BLOCK_DV: tl.constexpr = total.shape[1]
    RECORD: tl.constexpr = BLOCK_DV + 4
    records = scratch + tl.cdiv(tl.num_programs(0) * tl.num_programs(1), 16) * 32
    records += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * tl.num_programs(2) * BLOCK_H * RECORD
    row, dv = tl.arange(0, 16)[:, None], tl.arange(0, BLOCK_DV)[None, :]
    own = records + (tl.program_id(2) * BLOCK_H + row) * RECORD
    tl.store(own + dv, total, mask=row < BLOCK_H)
    tl.store(own + BLOCK_DV, top, mask=row < BLOCK_H)
    tl.store(own + BLOCK_DV + 1, mass, mask=row < BLOCK_H)

    counter = tile_counter(scratch)
    if is_last_to_arrive(counter, seen, splits):
        head, every = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, MOST_SPLITS)[None, :]
        figures = records + (every * BLOCK_H + head) * RECORD + BLOCK_DV
        tops = tl.load(figures, mask=every < splits, other=HIDDEN, cache_modifier=".cg")
        masses = tl.load(figures + 1, mask=every < splits, other=0.0, cache_modifier=".cg")
        highest = tl.max(tops, 1)[:, None]
        merged = tl.zeros((BLOCK_H, BLOCK_DV), tl.float32)
        for first in range(0, splits, 8):
            for i in tl.static_range(8):  # unrolled, so that the loads wait together
                record, exists = records + ((first + i) * BLOCK_H + head) * RECORD, head * 0 + first + i < splits
                its_top = tl.load(record + BLOCK_DV, mask=exists, other=HIDDEN, cache_modifier=".cg")
                merged += tl.exp(its_top - highest) * tl.load(record + dv, mask=exists, other=0.0, cache_modifier=".cg")
        merged /= tl.sum(masses * tl.exp(tops - highest), 1)[:, None]
        tl.store(out + head * DV + dv, merged, mask=(head < heads) & (dv < DV))
        tl.store(counter, 0)
