"""Attention for a few new tokens in each sequence, which also appends them to the KV cache.

    q, k         = rotate(norm(q)), rotate(norm(k))                      each step only if asked for
    out[row, h]  = softmax(SCALE * q[row, h] . keys[h // GROUP, t]) @ values[h // GROUP, t]

In LATENT attention the score is q . keys + side . values, the weights go on the keys, and side and v are the ones that
rotate. If it is GATED, sigmoid(side) multiplies the result. options.py has the other options.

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

from ..language.hopper import pdl_hand_over, pdl_launch_dependents, pdl_wait, prefetch
from ..language.split_k import peek_counter
from ..language.tile_ops import address_in_table, prefetch_lines
from .heads import load_heads, store_heads
from .softmax import MASKED_SCORE, attend_to, load_past, merge_splits, scaled, slot_of

HEADER, PER_SEQUENCE = tl.constexpr(5), tl.constexpr(3)  # numbers in the table


@triton.jit(do_not_specialize=["entry", "rotary_stride", "early"])
def attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, scratch: tl.tensor, table: tl.tensor, cos: tl.tensor,
    sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, sinks: tl.tensor, side: tl.tensor, positions: tl.tensor,
    entry: tl.tensor, rotary_stride: tl.tensor, early: tl.tensor,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    SIDE_STRIDE: tl.constexpr, Q_HEAD: tl.constexpr, SIDE_HEAD: tl.constexpr, TOKENS: tl.constexpr, PAGE: tl.constexpr,
    APPENDS: tl.constexpr, ATTENDS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr,
    DV: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, SINKS: tl.constexpr, BETA: tl.constexpr,
    PERIOD: tl.constexpr, GATED: tl.constexpr, LATENT: tl.constexpr, ROTARY: tl.constexpr, TABLES: tl.constexpr,
    READS_PAIRS: tl.constexpr, WRITES_PAIRS: tl.constexpr, Q_NORM: tl.constexpr, K_NORM: tl.constexpr,
    V_NORM: tl.constexpr, NORM_EPS: tl.constexpr, NORM_OFFSET: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_DK: tl.constexpr, BLOCK_DV: tl.constexpr, BLOCK_T: tl.constexpr,
    SHORTEST: tl.constexpr, PRELOADS: tl.constexpr, USE_PDL: tl.constexpr,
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

    if split >= splits:
        if USE_PDL:
            if early == 0:  # or else it makes room for the next product at once
                pdl_wait()
    else:
        if USE_PDL:
            line = tl.arange(0, 8) * 64
            if K_NORM == "weighted":
                prefetch_lines(q_weight + tl.minimum(line, DK - 1))
                prefetch_lines(k_weight + tl.minimum(line, DK - 1))
            if SINKS:
                prefetch_lines(sinks + kv_head * GROUP)
        head, dk, dv = tl.arange(0, 16)[:, None], tl.arange(0, BLOCK_DK)[None, :], tl.arange(0, BLOCK_DV)[None, :]
        tile, is_masked = tl.arange(0, BLOCK_T), mask_stride > 0
        sees_itself = tl.load(visible_at + position, mask=is_real & is_masked, other=1) != 0
        if PRELOADS and (APPENDS and ATTENDS):  # then no kernel of this step writes these
            pdl_launch_dependents(1 - early)
            first_keys, first_values, first_visible = load_past(
                keys, values, blocks, visible_at, is_masked, start + tile, stop, dk, dv, DK, DV, KV_HEADS, PAGE
            )
        pdl_hand_over(USE_PDL, early)
        seen = peek_counter(scratch, splits)
        first_head = kv_head * GROUP + tl.program_id(1) * BLOCK_H
        heads = tl.minimum(GROUP - tl.program_id(1) * BLOCK_H, BLOCK_H)
        cos, sin, one = cos + row * rotary_stride, sin + row * rotary_stride, tl.zeros((1, 1), tl.int32)
        side += row * SIDE_STRIDE + first_head * SIDE_HEAD
        K_ROTARY: tl.constexpr = 0 if LATENT else ROTARY
        query = load_heads(
            q + row * Q_STRIDE + (first_head + head) * Q_HEAD, head < heads, q_weight, cos, sin, DK, BLOCK_DK, Q_NORM,
            NORM_EPS, NORM_OFFSET, K_ROTARY, TABLES, READS_PAIRS, WRITES_PAIRS,
        )
        key = load_heads(
            k + row * K_STRIDE + kv_head * DK + one, one == 0, k_weight, cos, sin, DK, BLOCK_DK, K_NORM, NORM_EPS,
            NORM_OFFSET, K_ROTARY, TABLES, READS_PAIRS, WRITES_PAIRS,
        )
        value = load_heads(
            v + row * V_STRIDE + kv_head * DV + one, one == 0, k_weight, cos, sin, DV, BLOCK_DV, V_NORM, NORM_EPS,
            NORM_OFFSET, ROTARY - K_ROTARY, TABLES, READS_PAIRS, WRITES_PAIRS,
        )
        if GATED and ATTENDS:
            gate = tl.load(side + head * SIDE_HEAD + dv, mask=(head < heads) & (dv < DV), other=0.0)
        if APPENDS:
            appends = is_real & (split == 0) & (tl.program_id(1) == 0)
            new_slot = slot_of(position, appends, blocks, KV_HEADS, PAGE)
            tl.store(keys + new_slot * DK + dk, key, mask=appends & (dk < DK))
            tl.store(values + new_slot * DV + dv, value, mask=appends & (dv < DV))

        if ATTENDS:
            scale = SCALE
            if PERIOD > 0:
                scale *= 1 + BETA * tl.log(1 + (tl.load(positions + row) // PERIOD).to(tl.float32))
            score, weighed, rope_query = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), value, query
            if LATENT:
                rope_query = load_heads(
                    side + head * SIDE_HEAD, head < heads, q_weight, cos, sin, DV, BLOCK_DV, V_NORM, NORM_EPS,
                    NORM_OFFSET, ROTARY, TABLES, READS_PAIRS, WRITES_PAIRS,
                )
                score, weighed = score + tl.sum(rope_query.to(tl.float32) * value.to(tl.float32), 1), key

            # The first split starts from the new token, and from the head's sink: a score that has no value.
            score = scaled(score, scale, SOFTCAP)[:, None]
            score = tl.where(sees_itself, score, MASKED_SCORE)
            sink = tl.full((16, 1), MASKED_SCORE, tl.float32)
            if SINKS:
                sink = tl.load(sinks + first_head + head, mask=head < heads, other=0.0).to(tl.float32)
            m_i, counts = tl.maximum(score, sink), (split == 0).to(tl.float32)
            l_i = (tl.exp(score - m_i) + tl.exp(sink - m_i)) * counts
            acc = tl.exp(score - m_i) * counts * weighed.to(tl.float32)
            m_i = tl.where(split == 0, m_i, MASKED_SCORE)

            if PRELOADS and APPENDS:
                m_i, l_i, acc = attend_to(
                    first_keys, first_values, first_visible, query, rope_query, scale, m_i, l_i, acc, SOFTCAP, LATENT
                )
                start += BLOCK_T
            if start < stop:
                for first in range(start, stop, BLOCK_T):
                    past_keys, past_values, visible = load_past(
                        keys, values, blocks, visible_at, is_masked, first + tile, stop, dk, dv, DK, DV, KV_HEADS, PAGE
                    )
                    m_i, l_i, acc = attend_to(
                        past_keys, past_values, visible, query, rope_query, scale, m_i, l_i, acc, SOFTCAP, LATENT
                    )

            D: tl.constexpr = DK if LATENT else DV
            out += (row * KV_HEADS * GROUP + first_head) * D
            if GATED:
                acc *= tl.sigmoid(gate.to(tl.float32))
            if splits == 1:
                store_heads(acc / l_i, out, heads, D)
            else:
                merge_splits(m_i, l_i, acc, out, scratch, seen, splits, heads, D, BLOCK_H)
