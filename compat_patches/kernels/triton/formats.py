"""What the kernels ask of a packed format: which columns a tile holds, and its weights."""

import triton
import triton.language as tl

from .awq import unpack_awq
from .gptq import unpack_gptq
from .hqq import hqq_columns, unpack_hqq
from .tensors import below


@triton.jit
def columns_of(
    tile: tl.tensor, N: tl.tensor, period: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    N_ALIGN: tl.constexpr, COLUMNS: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """The output column of each row of a tile, and whether it exists."""
    if FORMAT == "hqq":
        column = hqq_columns(tile, N, period, BITS, SPAN, COLUMNS)
    else:
        column = tile * COLUMNS + tl.arange(0, COLUMNS)
    return column, below(column, N, FORMAT != "hqq" and N_ALIGN >= COLUMNS)


@triton.jit
def unpack(
    qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, g_idx: tl.tensor, tile: tl.tensor, start: tl.tensor,
    N: tl.tensor, K: tl.tensor, groups: tl.tensor, period: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr,
    GROUP: tl.constexpr, SPAN: tl.constexpr, ZERO_OFFSET: tl.constexpr, ACT_ORDER: tl.constexpr,
    N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, DTYPE: tl.constexpr,
    THREADS: tl.constexpr, STRIDE: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """The tile from k = start on: [COLUMNS, DEPTH / 2] pairs of `code - zero`, and [COLUMNS, runs] scales.

    A run is a stretch of k with one scale. SPAN is how many weights of the tile share a scale.
    THREADS is the size of the block if the tile goes straight to the tensor cores, else 0.
    STRIDE is how far apart the columns of one thread lie.
    """
    if FORMAT == "awq":
        centred, scale = unpack_awq(
            qweight, scales, zeros, tile, start, N, K, GROUP, SPAN, N_ALIGN, K_ALIGN, COLUMNS, DEPTH, DTYPE, THREADS,
            STRIDE,
        )
    elif FORMAT == "gptq":
        centred, scale = unpack_gptq(
            qweight, scales, zeros, g_idx, tile, start, N, K, groups, BITS, GROUP, SPAN, ZERO_OFFSET, ACT_ORDER,
            N_ALIGN, K_ALIGN, COLUMNS, DEPTH, DTYPE, THREADS,
        )
    else:
        centred, scale = unpack_hqq(
            qweight, scales, zeros, tile, start, N, K, groups, period, BITS, SPAN, K_ALIGN, COLUMNS, DEPTH, THREADS
        )
    return centred, scale
