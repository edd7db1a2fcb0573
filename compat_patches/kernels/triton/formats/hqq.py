"""Unpacks a tile of mixtral-offloading's HQQ layout.

A word holds neighbouring columns of one k, and column n takes the scales of group n % groups. A tile of neighbouring
columns would thus read 4 bytes of scale and zero for each weight. But rows of `qweight` that lie `period` apart belong
to the same groups, so a tile takes such rows instead, and reads their scales once:

    row of qweight = phase + period * (lap * SPAN + i),  for i < SPAN

phase  a row's number modulo the period. A tile has PHASES of them.
lap    which SPAN rows of a phase the tile takes, where the phase has more.
slot   a field of a word. A tile takes SLOTS from each; a 3-bit word has ten, so PASSES = 3 tiles share it.

The BLOCK_N columns of a tile are ordered [PHASES, SPAN, SLOTS].
"""

import triton
import triton.language as tl

from ..language.half2 import from_floats, pick_bytes, subtract, subtract_zeros
from ..language.tile_ops import below, even_and_odd_columns, repeat_columns, repeat_rows, words_in


@triton.jit
def locate_tile(
    tile: tl.tensor, N: tl.tensor, period: tl.tensor, BITS: tl.constexpr, SPAN: tl.constexpr, BLOCK_N: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """The tile's phases, its rows of `qweight` (-1 for none), and the first of its slots in a word."""
    PER_WORD: tl.constexpr = 10 if BITS == 3 else 8 // BITS
    SLOTS: tl.constexpr = 2 if BITS == 4 else 4
    PASSES: tl.constexpr = 3 if BITS == 3 else 1  # ten slots are no power of two: three tiles share a word
    PHASES: tl.constexpr = BLOCK_N // SLOTS // SPAN
    rows = tl.cdiv(N, PER_WORD)
    laps = tl.cdiv(tl.cdiv(rows, period), SPAN)
    phase = tile // PASSES // laps * PHASES + tl.arange(0, PHASES)
    row = phase[:, None] + period * (tile // PASSES % laps * SPAN + tl.arange(0, SPAN))[None, :]
    row = tl.where((phase[:, None] < period) & (row < rows), row, -1)
    return phase, tl.reshape(row, (PHASES * SPAN,)), tile % PASSES * SLOTS


@triton.jit
def hqq_columns(
    tile: tl.tensor, N: tl.tensor, period: tl.tensor, BITS: tl.constexpr, SPAN: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """The output column of each row of the tile; N for a row that holds none."""
    PER_WORD: tl.constexpr = 10 if BITS == 3 else 8 // BITS
    _, row, first_slot = locate_tile(tile, N, period, BITS, SPAN, BLOCK_N)
    place = PER_WORD - 1 - first_slot - tl.arange(0, BLOCK_N // row.shape[0])  # the first column is the highest slot
    column = tl.where((row[:, None] >= 0) & (place[None, :] >= 0), row[:, None] * PER_WORD + place[None, :], N)
    return tl.reshape(column, (BLOCK_N,))


@triton.jit
def share_across_span(values: tl.tensor, SLOTS: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    PHASES: tl.constexpr = values.shape[0] // SLOTS
    BLOCK_K: tl.constexpr = values.shape[1]
    by_phase = tl.reshape(values, (PHASES, SLOTS, BLOCK_K))
    shared = tl.broadcast_to(by_phase[:, None, :, :], (PHASES, SPAN, SLOTS, BLOCK_K))
    return tl.reshape(shared, (PHASES * SPAN * SLOTS, BLOCK_K))


@triton.jit
def unpack_hqq(
    qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, tile: tl.tensor, start: tl.tensor, N: tl.tensor,
    K: tl.tensor, groups: tl.tensor, period: tl.tensor, BITS: tl.constexpr, SPAN: tl.constexpr,
    K_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, THREADS: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    PER_WORD: tl.constexpr = 10 if BITS == 3 else 8 // BITS
    phase, row, first_slot = locate_tile(tile, N, period, BITS, SPAN, BLOCK_N)
    SLOTS: tl.constexpr = BLOCK_N // row.shape[0]
    row = tl.maximum(row, 0)[:, None]
    k = start + tl.arange(0, BLOCK_K)[None, :]
    live = below(k, K, K_ALIGN >= BLOCK_K)
    if BITS == 3:
        even, odd = even_and_odd_columns(tl.load(qweight + row * K + k, mask=live, other=0) >> 3 * first_slot)
        words = pick_bytes(even, odd, 0x5410)
    else:
        stride, step = words_in(K, K_ALIGN, 8), start // BLOCK_K * (BLOCK_K // 4)
        pointers = qweight.to(tl.pointer_type(tl.int32)) + row * stride
        if THREADS > 0:  # a deep tile is staged in strips of 32 bytes, which spreads its rows over the banks
            STRIP: tl.constexpr = 8 if BLOCK_K > 64 else BLOCK_K // 4
            strip = tl.arange(0, BLOCK_K // 4 // STRIP)[:, None, None]
            word = step + strip * STRIP + tl.arange(0, STRIP)[None, None, :]
            words = tl.load(pointers[None, :, :] + word, mask=below(word, stride, K_ALIGN >= BLOCK_K), other=0)
            words = tl.reshape(tl.permute(words, (1, 0, 2)), (row.shape[0], BLOCK_K // 4))
        else:  # Triton 3.1 aborts on a staged load with three dimensions
            word = step + tl.arange(0, BLOCK_K // 4)[None, :]
            words = tl.load(pointers + word, mask=below(word, stride, K_ALIGN >= BLOCK_K), other=0)
        words = repeat_columns(words, 2)
        words = pick_bytes(words, words, 0x1100 + tl.arange(0, BLOCK_K // 2)[None, :] % 2 * 0x2222)
    codes = repeat_rows(words, SLOTS) >> (tl.arange(0, BLOCK_N) % SLOTS * BITS)[:, None]
    codes = subtract_zeros(codes, tl.zeros((BLOCK_N, 1), tl.int32), 0x00010001, BITS, tl.float16)

    place = tl.maximum(PER_WORD - 1 - first_slot - tl.arange(0, SLOTS), 0)
    group = tl.reshape((phase[:, None] * PER_WORD + place[None, :]) % groups, (BLOCK_N // SPAN,))
    offsets = group[:, None] * K + k
    zero = share_across_span(tl.load(zeros + offsets, mask=live, other=0.0), SLOTS, SPAN)
    scale = share_across_span(tl.load(scales + offsets, mask=live, other=0.0), SLOTS, SPAN)
    return subtract(codes, from_floats(zero.to(tl.float16), BLOCK_K // 2), tl.float16), scale
