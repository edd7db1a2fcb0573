"""Floats with a row for each group of inputs and a column for each output: scales, or zero points that are floats."""

from __future__ import annotations

import triton
import triton.language as tl

from ..language.gluon import gl, gluon_jit
from ..language.half2 import low_half, pick_bytes, to_floats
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
def runs_from(start: tl.tensor, K: tl.tensor, META: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first k of each of a tile's runs, and whether it exists."""
    run = start + tl.arange(0, META.value.BLOCK_K // META.value.SPAN) * META.value.SPAN
    return run, below(run, K, META.value.WHOLE_K)


@triton.jit
def load_scales(
    scales: tl.tensor, group: tl.tensor, live: tl.tensor, tile: tl.tensor, N: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    """[BLOCK_N, groups] scales. Read as int32: Triton prefetches nothing narrower per thread."""
    DTYPE: tl.constexpr = scales.dtype.element_ty
    BITS: tl.constexpr = scales.dtype.element_ty.primitive_bitwidth
    WORDS: tl.constexpr = META.value.BLOCK_N * BITS // 32
    word, stride = tile * WORDS + tl.arange(0, WORDS), words_in(N, META.value.N_ALIGN, BITS)
    pointers = scales.to(tl.pointer_type(tl.int32)) + group[:, None] * stride + word[None, :]
    words = load_few(pointers, live[:, None] & below(word, stride, META.value.WHOLE_N)[None, :], META.value.THREADS)
    if BITS == 32:
        values = words.to(tl.float32, bitcast=True)
    elif META.value.STRIDE == 1:
        values = to_floats(words, DTYPE)
    else:  # the halves of a word belong to different threads
        values = low_half(repeat_columns(words, 2) >> tl.arange(0, META.value.BLOCK_N)[None, :] % 2 * 16, DTYPE)
    return tl.trans(values)


@gluon_jit
def side_words_in_rows(
    tensor: gl.tensor, column: gl.tensor, group: gl.tensor, N: gl.tensor, PER_WORD: gl.constexpr
) -> gl.tensor:
    """For a tensor with a row for each group, in which a word holds PER_WORD columns."""
    return tensor.to(gl.pointer_type(gl.int32)) + column // PER_WORD + group * (N // PER_WORD)


@gluon_jit
def float_pairs(words: gl.tensor, column: gl.tensor, STORED: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """From its side word, the column's 16-bit float in both halves of a pair."""
    pairs = pick_bytes(words, words, 0x1010 + column % 2 * 0x2222)
    if STORED != DTYPE:
        pairs = low_half(pairs, STORED).to(gl.float32).to(DTYPE).to(gl.uint16, bitcast=True).to(gl.int32) * 0x10001
    return pairs
