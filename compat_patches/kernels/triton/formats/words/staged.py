"""A few rows times a tile of 4-bit integer codes, for the releases of Triton before 3.5.

    sums[row, n] = sum over steps of  scale[n] * (x[row, k] @ (16 + code[k, n])  -  (16 + zero[n]) * sum of x[row, k])

Those releases take a tile to the tensor cores through shared memory, and again at most changes of its shape. They spare
it the second trip if a word's eight codes are unpacked along a new first axis, and the last axis stays the one along
which the words were loaded. A step of BLOCK_K inputs lies within one group.

The loop fetches its next words by itself. Triton 3.1 and 3.2 abort the process if they are asked to, for such a tile.
"""

import triton
import triton.language as tl

from ...language.tile_ops import below, dot
from ..scales import group_of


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
    x_rows: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, column: tl.tensor, across: tl.tensor,
    down: tl.tensor, width: tl.tensor, shift: tl.tensor, first: tl.tensor, last: tl.tensor, N: tl.tensor,
    META: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_M] sums for the [1, BLOCK_N] columns. `x_rows` is [BLOCK_M, 1] pointers.

    A step's words are the rows `down` and the columns `across` of `qweight`. Their codes start at the bits `shift`.
    """
    BLOCK_K: tl.constexpr = META.value.BLOCK_K
    live, live_word = below(column, N, META.value.WHOLE_N), below(across[None, None, :], width, META.value.WHOLE_N)
    source, length = qweight + down[None, :, None] * width + across[None, None, :], down.shape[0] * width

    total = tl.zeros((x_rows.shape[0], META.value.BLOCK_N), tl.float32)
    following = tl.load(source + first * length, mask=live_word)
    for step in range(first, last):
        words, group = following, group_of(step * BLOCK_K, META.value.GROUP_SIZE)
        following = tl.load(source + tl.minimum(step + 1, last - 1) * length, mask=live_word)
        inputs = tl.load(x_rows + step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :])
        scale = tl.load(scales + group * N + column, mask=live).to(tl.float32)
        zero = META.value.zero_points(zeros, group, column, live, N, META)
        codes = tl.permute(sixteen_plus(words >> shift, inputs.dtype), (1, 0, 2))
        sums = dot(inputs, tl.reshape(codes, (BLOCK_K, META.value.BLOCK_N)), tl.zeros_like(total))
        total += scale * (sums - (zero + 16).to(tl.float32) * tl.sum(inputs.to(tl.float32), 1)[:, None])
    return tl.trans(total)
