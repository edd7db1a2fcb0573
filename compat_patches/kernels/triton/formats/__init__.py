"""What the kernels ask of a packed format: which columns a tile holds, and its weights."""

import triton
import triton.language as tl

from ..language.tile_ops import below
from .awq import unpack_awq
from .gptq import unpack_gptq
from .hqq import hqq_columns, unpack_hqq


@triton.jit
def columns_of(
    tile: tl.tensor, N: tl.tensor, period: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    N_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """The output column of each row of a tile, and whether it exists."""
    if FORMAT == "hqq":
        column = hqq_columns(tile, N, period, BITS, SPAN, BLOCK_N)
    else:
        column = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    return column, below(column, N, FORMAT != "hqq" and N_ALIGN >= BLOCK_N)


@triton.jit
def unpack(
    qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, g_idx: tl.tensor, tile: tl.tensor, start: tl.tensor,
    N: tl.tensor, K: tl.tensor, groups: tl.tensor, period: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, SPAN: tl.constexpr, ZERO_OFFSET: tl.constexpr, ACT_ORDER: tl.constexpr,
    N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr,
    THREADS: tl.constexpr, STRIDE: tl.constexpr, SCALES_SUMS: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """The tile from k = start on: [BLOCK_N, BLOCK_K / 2] pairs of `code - zero`, and [BLOCK_N, runs] scales.

    A run is a stretch of k with one scale. SPAN is how many weights of the tile share a scale.
    THREADS is the size of the block if the tile goes straight to the tensor cores, else 0.
    STRIDE is how far apart the columns of one thread lie.
    SCALES_SUMS says that the scales will multiply float32 sums, so a power of two may move from the pairs into them.
    """
    if FORMAT == "awq":
        centred, scale = unpack_awq(
            qweight, scales, zeros, tile, start, N, K, GROUP_SIZE, SPAN, N_ALIGN, K_ALIGN, BLOCK_N, BLOCK_K, DTYPE,
            THREADS, STRIDE,
        )
    elif FORMAT == "gptq" or FORMAT == "float-zeros":
        centred, scale = unpack_gptq(
            qweight, scales, zeros, g_idx, tile, start, N, K, groups, BITS, GROUP_SIZE, SPAN, ZERO_OFFSET, ACT_ORDER,
            N_ALIGN, K_ALIGN, BLOCK_N, BLOCK_K, DTYPE, THREADS, FORMAT == "float-zeros", SCALES_SUMS,
        )
    else:
        centred, scale = unpack_hqq(
            qweight, scales, zeros, tile, start, N, K, groups, period, BITS, SPAN, K_ALIGN, BLOCK_N, BLOCK_K, THREADS
        )
    return centred, scale
