"""Unpacks a tile of AWQ's GEMM layout: each int32 holds eight columns of one k."""

import triton
import triton.language as tl

from .groups import group_of, load_scales
from .pairs import centre, pair_up, pick_bytes
from .tensors import below, load_few, repeat_rows, words_in


@triton.jit
def nibble_pairs(words: tl.tensor, PAIRS: tl.constexpr, DTYPE: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """From [a, b] words, the pairs of their 8a columns, and the `unit` that `centre` needs."""
    column = tl.arange(0, words.shape[0] * 8)[:, None]
    nibble = column % 2 * 4 + column % 8 // 2
    even, odd = pair_up(repeat_rows(words, 8), PAIRS)
    pairs = pick_bytes(even, odd, 0x4400 + nibble // 2 * 0x1111)
    unit = tl.full(column.shape, 0x00010001, tl.int32)
    if DTYPE == tl.float16:
        unit <<= nibble % 2 * 4
    else:
        pairs >>= nibble % 2 * 4
    return pairs, unit


@triton.jit
def unpack_awq(
    qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, tile: tl.tensor, start: tl.tensor, N: tl.tensor,
    K: tl.tensor, GROUP: tl.constexpr, SPAN: tl.constexpr, N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, DTYPE: tl.constexpr, THREADS: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    WORDS: tl.constexpr = COLUMNS // 8
    stride = words_in(N, N_ALIGN, 4)
    word = tile * WORDS + tl.arange(0, WORDS)
    live_word = below(word, stride, N_ALIGN >= COLUMNS)

    k = tl.arange(0, DEPTH)
    if THREADS > 0:  # staging rows in the order 0 4 1 5 2 6 3 7 halves the bank conflicts of reading them
        k = k // 8 * 8 + k % 2 * 4 + k % 8 // 2
    k += start
    mask = live_word[:, None] & below(k, K, K_ALIGN >= DEPTH)[None, :]
    words = tl.load(qweight + k[None, :] * stride + word[:, None], mask=mask, other=0)
    if THREADS > 0:
        words = tl.reshape(tl.permute(tl.reshape(words, (WORDS, DEPTH // 8, 4, 2)), (0, 1, 3, 2)), (WORDS, DEPTH))
    codes, unit = nibble_pairs(words, DEPTH // 2, DTYPE)

    run = start + tl.arange(0, DEPTH // SPAN) * SPAN
    group, live = group_of(run, GROUP), below(run, K, K_ALIGN >= DEPTH)
    zero_words = load_few(zeros + group[:, None] * stride + word[None, :], live[:, None] & live_word[None, :], THREADS)
    zero, unit = nibble_pairs(tl.trans(zero_words), DEPTH // 2, DTYPE)
    return centre(codes, zero, unit, 4, DTYPE), load_scales(scales, group, live, tile, N, N_ALIGN, COLUMNS, THREADS)
