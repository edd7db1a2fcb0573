"""Scales of the formats whose groups run along K: AWQ and GPTQ."""

import triton
import triton.language as tl

from ..language.half2 import low_half, to_floats
from ..language.tile_ops import below, load_few, repeat_columns, words_in


@triton.jit
def group_of(k: tl.tensor, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """GROUP_SIZE is 0 where one group spans K, so that such layers share one compiled kernel."""
    if GROUP_SIZE == 0:
        group = k * 0
    else:
        group = k // GROUP_SIZE
    return group


@triton.jit
def load_groups(g_idx: tl.tensor, live: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """The host checks the range when it can; the clamp keeps reads inside the tensors when it cannot."""
    group = tl.load(g_idx, mask=live, other=0).to(tl.int32).to(tl.uint32, bitcast=True)
    return tl.minimum(group, (groups - 1).to(tl.uint32)).to(tl.int32, bitcast=True)


@triton.jit
def load_scales(
    scales: tl.tensor, group: tl.tensor, live: tl.tensor, tile: tl.tensor, N: tl.tensor,
    N_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, THREADS: tl.constexpr, STRIDE: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, groups] scales. Read as int32: Triton prefetches nothing narrower per thread."""
    DTYPE: tl.constexpr = scales.dtype.element_ty
    BITS: tl.constexpr = scales.dtype.element_ty.primitive_bitwidth
    word = tile * (BLOCK_N * BITS // 32) + tl.arange(0, BLOCK_N * BITS // 32)
    stride = words_in(N, N_ALIGN, BITS)
    pointers = scales.to(tl.pointer_type(tl.int32)) + group[:, None] * stride + word[None, :]
    words = load_few(pointers, live[:, None] & below(word, stride, N_ALIGN >= BLOCK_N)[None, :], THREADS)
    if BITS == 32:
        values = words.to(tl.float32, bitcast=True)
    elif STRIDE == 1:
        values = to_floats(words, DTYPE)
    else:  # the halves of a word belong to different threads
        values = low_half(repeat_columns(words, 2) >> tl.arange(0, BLOCK_N)[None, :] % 2 * 16, DTYPE)
    return tl.trans(values)
