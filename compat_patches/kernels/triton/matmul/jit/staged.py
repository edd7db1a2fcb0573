"""A few rows times a tile of a 4-bit weight, for the releases of Triton before 3.5.

    sums[row, n] = sum over steps of  scale[n] * (x[row, k] @ (16 + code[k, n])  -  (16 + zero[n]) * sum of x[row, k])

Those releases take a tile to the tensor cores through shared memory, and again at most changes of its shape. They spare
it the second trip if a word's eight codes are unpacked along a new first axis, and the last axis stays the one along
which the words were loaded. A step of BLOCK_K inputs lies within one group.

The loop fetches its next words by itself. Triton 3.1 and 3.2 abort the process if they are asked to, for such a tile.
"""

import triton
import triton.language as tl

from ...formats.awq import awq_shift
from ...formats.gptq import packed_zeros
from ...formats.scales import group_of
from ...language.tile_ops import below, words_in
from .mma import dot


@triton.jit
def sixteen_plus(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Sets the lowest four bits of each word into the top of the mantissa of 16.0, which needs no conversion."""
    if DTYPE == tl.float16:
        floats = (codes << 6 & 0x03C0 | 0x4C00).to(tl.int16).to(tl.float16, bitcast=True)
    else:
        floats = (codes << 3 & 0x0078 | 0x4180).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return floats


@triton.jit
def staged_sums(
    x_rows: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, tile: tl.tensor, first: tl.tensor,
    last: tl.tensor, N: tl.tensor, FORMAT: tl.constexpr, GROUP_SIZE: tl.constexpr, ZERO_OFFSET: tl.constexpr,
    N_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_M] sums. `x_rows` is [BLOCK_M, 1] pointers."""
    WORDS: tl.constexpr = BLOCK_N // 8
    WHOLE: tl.constexpr = N_ALIGN >= BLOCK_N
    stride, place, column = words_in(N, N_ALIGN, 4), tl.arange(0, 8)[:, None, None], tl.arange(0, BLOCK_N)[None, :]
    if FORMAT == "awq":  # the tile has the first column of every word, then the second, and so on
        column = tile * BLOCK_N + column % WORDS * 8 + column // WORDS
        across, down, width = tile * WORDS + tl.arange(0, WORDS), tl.arange(0, BLOCK_K), stride
        shift = awq_shift(place)
    else:
        column += tile * BLOCK_N
        across, down, width = tile * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K // 8), N
        shift = place * 4
    live, live_word = below(column, N, WHOLE), below(across[None, None, :], width, WHOLE)
    source, length = qweight + down[None, :, None] * width + across[None, None, :], down.shape[0] * width

    total = tl.zeros((x_rows.shape[0], BLOCK_N), tl.float32)
    following = tl.load(source + first * length, mask=live_word)
    for step in range(first, last):
        words, group = following, group_of(step * BLOCK_K, GROUP_SIZE)
        following = tl.load(source + tl.minimum(step + 1, last - 1) * length, mask=live_word)
        inputs = tl.load(x_rows + step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :])
        scale = tl.load(scales + group * N + column, mask=live).to(tl.float32)
        if FORMAT == "awq":
            zero = tl.load(zeros + group * stride + column // 8, mask=live) >> awq_shift(column % 8)
        else:
            zero = packed_zeros(zeros + group * stride, column, live, 4, ZERO_OFFSET)
        codes = tl.permute(sixteen_plus(words >> shift, inputs.dtype), (1, 0, 2))
        sums = dot(inputs, tl.reshape(codes, (BLOCK_K, BLOCK_N)), tl.zeros_like(total))
        total += scale * (sums - ((zero & 15) + 16).to(tl.float32) * tl.sum(inputs.to(tl.float32), 1)[:, None])
    total = tl.trans(total)
    if FORMAT == "awq":
        total = tl.reshape(tl.permute(tl.reshape(total, (8, WORDS, total.shape[1])), (1, 0, 2)), total.shape)
    return total
