"""Unpacks a tile of AWQ's GEMM layout: each int32 holds eight columns of one k."""

import triton
import triton.language as tl

from ..language.half2 import from_halves, pair_up, pick_bytes, subtract_zeros
from ..language.tile_ops import below, load_few, repeat_rows, words_in
from .scales import group_of, load_scales


@triton.jit
def awq_shift(place: tl.tensor) -> tl.tensor:
    """The bit at which the code of a word's column, from 0 to 7, starts."""
    return place % 2 * 16 + place // 2 * 4


@triton.jit
def nibble_pairs(words: tl.tensor, PAIRS: tl.constexpr, DTYPE: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """From [a, b] words, the pairs of their 8a columns, and the `unit` that `subtract_zeros` needs."""
    column = tl.arange(0, words.shape[0] * 8)[:, None]
    nibble = column % 2 * 4 + column % 8 // 2
    even, odd = pair_up(repeat_rows(words, 8), PAIRS)
    # The low half gets the byte of the even k that holds this column's nibble, and the high half that of the odd k.
    pairs = pick_bytes(even, odd, 0x4400 + nibble // 2 * 0x1111)
    unit = tl.full(column.shape, 0x00010001, tl.int32)  # bit 0 of each half
    if DTYPE == tl.float16:
        unit <<= nibble % 2 * 4
    else:
        pairs >>= nibble % 2 * 4
    return pairs, unit


@triton.jit
def codes_from_words(
    qweight: tl.tensor, stride: tl.tensor, tile: tl.tensor, start: tl.tensor, K: tl.tensor, WHOLE_N: tl.constexpr,
    WHOLE_K: tl.constexpr, WORDS: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr, STAGED: tl.constexpr,
) -> tl.tensor:
    word, k = tile * WORDS + tl.arange(0, WORDS), tl.arange(0, BLOCK_K)
    if STAGED:  # staging rows in the order 0 4 1 5 2 6 3 7 halves the bank conflicts of reading them
        k = k // 8 * 8 + k % 2 * 4 + k % 8 // 2
    k += start
    mask = below(word, stride, WHOLE_N)[:, None] & below(k, K, WHOLE_K)[None, :]
    words = tl.load(qweight + k[None, :] * stride + word[:, None], mask=mask, other=0)
    if STAGED:
        words = tl.reshape(tl.permute(tl.reshape(words, (WORDS, BLOCK_K // 8, 4, 2)), (0, 1, 3, 2)), (WORDS, BLOCK_K))
    codes, _unit = nibble_pairs(words, BLOCK_K // 2, DTYPE)
    return codes


@triton.jit
def codes_from_halves(
    qweight: tl.tensor, stride: tl.tensor, tile: tl.tensor, start: tl.tensor, K: tl.tensor, WHOLE_N: tl.constexpr,
    WHOLE_K: tl.constexpr, WORDS: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:
    """The same codes, for threads that each hold half a word: its even columns, or its odd ones.

    One transposing read of shared memory then pairs up the k. Staging in strips of 32 bytes halves its bank conflicts.
    """
    half = tile * 2 * WORDS + tl.arange(0, WORDS // 8)[:, None, None] * 16 + tl.arange(0, 16)[None, None, :]
    k = start + tl.arange(0, BLOCK_K)[None, :, None]
    mask = below(half, 2 * stride, WHOLE_N) & below(k, K, WHOLE_K)
    halves = tl.load(qweight.to(tl.pointer_type(tl.int16)) + k * 2 * stride + half, mask=mask, other=0)
    pairs = from_halves(tl.reshape(tl.permute(halves, (0, 2, 1)), (2 * WORDS, BLOCK_K)))
    pairs = tl.broadcast_to(tl.reshape(pairs, (WORDS, 1, 2, BLOCK_K // 2)), (WORDS, 4, 2, BLOCK_K // 2))
    nibble = tl.arange(0, 8 * WORDS)[:, None] // 2 % 4
    return tl.reshape(pairs, (8 * WORDS, BLOCK_K // 2)) >> (nibble // 2 * 8 if DTYPE == tl.float16 else nibble * 4)


@triton.jit
def unpack_awq(
    qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, tile: tl.tensor, start: tl.tensor, N: tl.tensor,
    K: tl.tensor, GROUP_SIZE: tl.constexpr, SPAN: tl.constexpr, N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr, THREADS: tl.constexpr, STRIDE: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    WORDS: tl.constexpr = BLOCK_N // 8
    WHOLE_N: tl.constexpr = N_ALIGN >= BLOCK_N
    WHOLE_K: tl.constexpr = K_ALIGN >= BLOCK_K
    stride = words_in(N, N_ALIGN, 4)
    if STRIDE == 2:
        codes = codes_from_halves(qweight, stride, tile, start, K, WHOLE_N, WHOLE_K, WORDS, BLOCK_K, DTYPE)
    else:
        codes = codes_from_words(qweight, stride, tile, start, K, WHOLE_N, WHOLE_K, WORDS, BLOCK_K, DTYPE, THREADS > 0)

    run, word = start + tl.arange(0, BLOCK_K // SPAN) * SPAN, tile * WORDS + tl.arange(0, WORDS)[None, :]
    group, live = group_of(run, GROUP_SIZE), below(run, K, WHOLE_K)
    zero_words = load_few(zeros + group[:, None] * stride + word, live[:, None] & below(word, stride, WHOLE_N), THREADS)
    zero, unit = nibble_pairs(tl.trans(zero_words), BLOCK_K // 2, DTYPE)
    scale = load_scales(scales, group, live, tile, N, N_ALIGN, BLOCK_N, THREADS, STRIDE)
    return subtract_zeros(codes, zero, unit, 4, DTYPE), scale
