"""The online softmax of the attention kernel: a tile of past tokens at a time, and then the splits of the context."""

import triton
import triton.language as tl

from ..language.split_k import is_last_to_arrive, tile_counter
from ..language.tile_ops import product
from .heads import store_heads

MASKED_SCORE = tl.constexpr(-1e30)  # unlike -inf, it may be subtracted from itself


@triton.jit
def scaled(products: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    scores = products * scale
    if SOFTCAP > 0:  # SOFTCAP * tanh(scores / SOFTCAP)
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
    return scores


@triton.jit
def slot_of(t: tl.tensor, live: tl.tensor, blocks: tl.tensor, KV_HEADS: tl.constexpr, PAGE: tl.constexpr) -> tl.tensor:
    """Where tokens are among one head's keys or values."""
    if PAGE > 0:
        t = tl.load(blocks + t // PAGE, mask=live, other=0) * (KV_HEADS * PAGE) + t % PAGE
    return t


@triton.jit
def load_past(
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    visible_at: tl.tensor,
    is_masked: tl.tensor,
    t: tl.tensor,
    stop: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    DK: tl.constexpr,
    DV: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """The keys and values of the tokens t, and which of them are visible."""
    slot = slot_of(t, t < stop, blocks, KV_HEADS, PAGE)[:, None]
    past_keys = tl.load(keys + slot * DK + dk, mask=(t < stop)[:, None] & (dk < DK), other=0.0)
    past_values = tl.load(values + slot * DV + dv, mask=(t < stop)[:, None] & (dv < DV), other=0.0)
    unmasked = tl.load(visible_at + t, mask=(t < stop) & is_masked, other=1) != 0
    return past_keys, past_values, (unmasked & (t < stop))[None, :]


@triton.jit
def attend_to(
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    query: tl.tensor,
    rope_query: tl.tensor,
    scale: tl.tensor,
    m_i: tl.tensor,
    l_i: tl.tensor,
    acc: tl.tensor,
    SOFTCAP: tl.constexpr,
    LATENT: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    scores = product(query, tl.trans(keys))
    if LATENT:
        scores, values = scores + product(rope_query, tl.trans(values)), keys
    scores = tl.where(visible, scaled(scores, scale, SOFTCAP), MASKED_SCORE)
    m_ij = tl.maximum(m_i, tl.max(scores, 1)[:, None])
    p, alpha = tl.where(visible, tl.exp(scores - m_ij), 0.0), tl.exp(m_i - m_ij)
    return m_ij, l_i * alpha + tl.sum(p, 1)[:, None], acc * alpha + product(p.to(values.dtype), values)


@triton.jit
def merge_splits(
    m_i: tl.tensor,
    l_i: tl.tensor,
    acc: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    seen: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    D: tl.constexpr,
    BLOCK_H: tl.constexpr,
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
        head = tl.arange(0, BLOCK_H)[:, None]
        highest, total = tl.full((BLOCK_H, 1), MASKED_SCORE, tl.float32), tl.zeros((BLOCK_H, 1), tl.float32)
        merged = tl.zeros((BLOCK_H, BLOCK_DV), tl.float32)
        for first in range(0, splits, 8):  # unrolled, so that the loads of eight splits wait together
            record, left, m_ij = records + (first * BLOCK_H + head) * RECORD, head * 0 + splits - first, highest
            for i in tl.static_range(8):
                m_ij = tl.maximum(m_ij, load_record(record + BLOCK_DV, i, left, MASKED_SCORE, BLOCK_H * RECORD))
            alpha, highest = tl.exp(highest - m_ij), m_ij
            merged, total = merged * alpha, total * alpha
            for i in tl.static_range(8):
                beta = tl.exp(load_record(record + BLOCK_DV, i, left, MASKED_SCORE, BLOCK_H * RECORD) - m_ij)
                merged += beta * load_record(record + dv, i, left, 0.0, BLOCK_H * RECORD)
                total += beta * load_record(record + BLOCK_DV + 1, i, left, 0.0, BLOCK_H * RECORD)
        store_heads(merged / total, out, heads, D)
        tl.store(counter, 0)


@triton.jit
def load_record(
    first: tl.tensor, SPLIT: tl.constexpr, splits: tl.tensor, OTHER: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    return tl.load(first + SPLIT * STRIDE, mask=splits > SPLIT, other=OTHER, cache_modifier=".cg")
