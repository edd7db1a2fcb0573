"""Unpacks a tile of GPTQ's layout: codes are a bit stream along K, zeros one along N, or else floats."""

import triton
import triton.language as tl

from ..language.half2 import FRACTION, from_floats, pair_up, pick_bytes, subtract, subtract_float_zeros, subtract_zeros
from ..language.tile_ops import below, load_few, repeat_columns, words_in
from .scales import group_of, load_groups, load_scales


@triton.jit
def load_words(
    streams: tl.tensor, live: tl.tensor, word: tl.tensor, step: tl.tensor, length: tl.tensor, WHOLE: tl.constexpr,
    THREADS: tl.constexpr,
) -> tl.tensor:
    mask = live[:, None] & below(word, length, WHOLE)[None, :]
    return load_few(streams[:, None] + word[None, :] * step, mask, THREADS)


@triton.jit
def load_fields(
    streams: tl.tensor, live: tl.tensor, first: tl.tensor, step: tl.tensor, length: tl.tensor,
    WHOLE: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr, THREADS: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """COUNT fields of WIDTH bits from each stream, from word `first`: a word, and where in it each starts."""
    position = tl.arange(0, COUNT)[None, :] * WIDTH
    if 32 % WIDTH == 0:
        words = load_words(streams, live, first + tl.arange(0, COUNT * WIDTH // 32), step, length, WHOLE, THREADS)
        words = repeat_columns(words, 32 // WIDTH)
        shift = position % 32
    else:  # three-bit fields straddle words and line up again after three
        word = first + 3 * tl.arange(0, COUNT * WIDTH // 96)
        a = repeat_columns(load_words(streams, live, word, step, length, WHOLE, 0), 96 // WIDTH)
        b = repeat_columns(load_words(streams, live, word + 1, step, length, WHOLE, 0), 96 // WIDTH)
        c = repeat_columns(load_words(streams, live, word + 2, step, length, WHOLE, 0), 96 // WIDTH)
        # Not `position % 96`: Triton 3.8 and later compute that in pairs of 16 bits, which ptxas adds up wrongly.
        position = tl.arange(0, COUNT)[None, :] % (96 // WIDTH) * WIDTH
        low = tl.where(position < 32, a, tl.where(position < 64, b, c))
        # The four bytes from the one in which the field starts, which may run on into the next word.
        words = pick_bytes(low, tl.where(position < 32, b, c), 0x3210 + position % 32 // 8 * 0x1111)
        shift = position % 8
    return words, shift


@triton.jit
def load_zeros(
    zeros: tl.tensor, group: tl.tensor, live: tl.tensor, tile: tl.tensor, N: tl.tensor, BITS: tl.constexpr,
    SPAN: tl.constexpr, ZERO_OFFSET: tl.constexpr, N_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    THREADS: tl.constexpr, unit: tl.constexpr,
) -> tl.tensor:
    """Packed zero points, as the pairs that `subtract_zeros` takes."""
    stride = words_in(N, N_ALIGN, BITS)
    zero_words, zero_shift = load_fields(
        zeros + group * stride, live, tile * (BLOCK_N * BITS // 32), 1, stride, N_ALIGN >= BLOCK_N, BLOCK_N, BITS,
        THREADS,
    )
    even, odd = pair_up(tl.trans(zero_words), BLOCK_K // 2)
    zero_shift = tl.trans(zero_shift)
    # The sum wraps within its field: the packer stores a zero point of 0 as 0 - 1, which is all ones.
    if SPAN > 1:
        zero = ((even >> zero_shift) + ZERO_OFFSET & 2**BITS - 1) * unit
    else:  # k and k + 1 have zeros of their own: join the 16 bits of each word that hold this column
        zero = pick_bytes(even, odd, 0x5410 + zero_shift // 16 * 0x2222) >> zero_shift % 16
        zero = (zero & unit * (2**BITS - 1)) + unit * ZERO_OFFSET
    return zero


@triton.jit
def packed_zeros(
    rows: tl.tensor, column: tl.tensor, live: tl.tensor, BITS: tl.constexpr, ZERO_OFFSET: tl.constexpr
) -> tl.tensor:
    """GPTQ's zero points of these columns, from pointers to rows of `qzeros`."""
    word, shift = column * BITS // 32, column * BITS % 32
    stored = (tl.load(rows + word, mask=live).to(tl.uint32, bitcast=True) >> shift).to(tl.int32)
    if BITS == 3:
        stored |= tl.load(rows + word + 1, mask=live & (shift > 29), other=0) << (32 - shift) % 32
    return stored + ZERO_OFFSET & 2**BITS - 1


@triton.jit
def unpack_gptq(
    qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, g_idx: tl.tensor, tile: tl.tensor, start: tl.tensor,
    N: tl.tensor, K: tl.tensor, groups: tl.tensor, BITS: tl.constexpr, GROUP_SIZE: tl.constexpr, SPAN: tl.constexpr,
    ZERO_OFFSET: tl.constexpr, ACT_ORDER: tl.constexpr, N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr, THREADS: tl.constexpr, FLOAT_ZEROS: tl.constexpr,
    SCALES_SUMS: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    column = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    words, shift = load_fields(
        qweight + column, below(column, N, N_ALIGN >= BLOCK_N), start // 32 * BITS, N, K // 32 * BITS,
        K_ALIGN >= BLOCK_K, BLOCK_K // 2, 2 * BITS, 0,
    )
    # `words` has the codes of k and k + 1 side by side, from bit `shift`. Each must go to its own half of a pair.
    # At 4 bits the two are one byte, BA:  shiftless BA BA | BA BA, where the low half uses A and the high half B;
    #                                      otherwise 00 00 | 00 BA, times 0x1001, gives 00 0B | A0 BA.
    SHIFTLESS: tl.constexpr = BITS == 4 and (DTYPE == tl.float16 and SPAN > 1)
    unit: tl.constexpr = 0x00100001 if SHIFTLESS else 0x00010001
    if BITS == 8:  # each half gets its byte twice
        codes = pick_bytes(words, words, 0x1100 + shift // 8 * 0x1111)
    elif SHIFTLESS:  # both halves get the same byte, and each uses one nibble of it
        codes = pick_bytes(words, words, shift // 8 * 0x1111)
    elif BITS == 4:  # here and below, the product copies the second code to bit 16
        codes = pick_bytes(words, tl.zeros_like(words), 0x4440 + shift // 8) * 0x1001
    else:
        codes = (words >> shift & 4**BITS - 1) * (1 + 2 ** (16 - BITS))

    run = start + tl.arange(0, BLOCK_K // SPAN) * SPAN
    live = below(run, K, K_ALIGN >= BLOCK_K)
    if ACT_ORDER:
        group = load_groups(g_idx + run, live, groups)
    else:
        group = group_of(run, GROUP_SIZE)
    if FLOAT_ZEROS:
        zero = load_scales(zeros, group, live, tile, N, N_ALIGN, BLOCK_N, THREADS, 1)
    else:
        zero = load_zeros(
            zeros, group, live, tile, N, BITS, SPAN, ZERO_OFFSET, N_ALIGN, BLOCK_N, BLOCK_K, THREADS, unit
        )
    scale = load_scales(scales, group, live, tile, N, N_ALIGN, BLOCK_N, THREADS, 1)
    if not FLOAT_ZEROS:
        centred = subtract_zeros(codes, zero, unit, BITS, DTYPE)
    elif SHIFTLESS and SCALES_SUMS:
        centred, scale = subtract_float_zeros(codes, zero), scale.to(tl.float32) * (1 / FRACTION)
    else:  # a fraction would be lost beside the bias that `subtract_zeros` adds, so it is taken off apart
        centred = subtract_zeros(codes, tl.zeros((BLOCK_N, 1), tl.int32), unit, BITS, DTYPE)
        centred = subtract(centred, from_floats(zero.to(DTYPE), BLOCK_K // 2), DTYPE)
    return centred, scale
