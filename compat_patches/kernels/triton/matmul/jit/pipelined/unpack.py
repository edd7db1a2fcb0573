"""Turns one side of a stage into the tensor cores' left operand, within each thread's registers.

Of each eight inputs, the tensor cores give a thread one pair (see half2.py). So codes are held as
[eights of inputs, 64 places, 4 pairs], and what belongs to a column as [1, 64 places, 1].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....formats.awq import awq_shift
from ....language.half2 import low_half, mask_and_set, multiply, pick_bytes, subtract
from .columns import column_of

PAIRS = gl.constexpr(gl.BlockedLayout([1, 2, 1], [1, 8, 4], [1, 4, 1], [2, 1, 0]))
PLACES = gl.constexpr(gl.SliceLayout(0, gl.SliceLayout(2, PAIRS.value)))


@gluon.jit
def unit_and_bias(FORMAT: gl.constexpr, DTYPE: gl.constexpr) -> "tuple[gl.tensor, gl.tensor]":
    """For each place: the lowest bit of its code in both halves of a pair, and the float that a code is set into.

    `subtract_zeros` in half2.py explains both.
    """
    place = gl.arange(0, 64, PLACES)[None, :, None]
    unit = gl.full_like(place, 0x00010001)
    if DTYPE == gl.float16:
        unit = unit << place % 2 * 4 if FORMAT == "awq" else gl.full_like(place, 0x00100001)
    return unit, (0x64006400 if DTYPE == gl.float16 else 0x43004300) - (unit & 0x00100010) * 0x100


@gluon.jit
def float_pairs(words: gl.tensor, column: gl.tensor, STORED: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """The column's 16-bit float, in both halves of a pair."""
    pairs = pick_bytes(words, words, 0x1010 + column % 2 * 0x2222)
    if STORED != DTYPE:
        pairs = low_half(pairs, STORED).to(gl.float32).to(DTYPE).to(gl.uint16, bitcast=True).to(gl.int32) * 0x10001
    return pairs


@gluon.jit
def read_group(
    ring: gl.tuple, run: gl.tensor, SIDE: gl.constexpr, FORMAT: gl.constexpr, ZERO_OFFSET: gl.constexpr,
    STORED: gl.constexpr,
) -> "tuple[gl.tensor, gl.tensor]":
    """Pairs of each place's scale and zero. STORED is the dtype of the scales, and of zeros that are floats."""
    DTYPE: gl.constexpr = ring[0].dtype
    column = column_of(SIDE * 64 + gl.arange(0, 64, PLACES), FORMAT)[None, :, None]
    scale_words = ring[2].index(run).slice(SIDE * 64, 64).load(PLACES)[None, :, None]
    zero_words = ring[3].index(run).slice(SIDE * 64, 64).load(PLACES)[None, :, None]
    if FORMAT == "float-zeros":
        zero = float_pairs(zero_words, column, STORED, DTYPE)
    else:
        unit, bias = unit_and_bias(FORMAT, DTYPE)
        shift = awq_shift(column % 8) if FORMAT == "awq" else column % 8 * 4
        zero = ((zero_words >> shift) + ZERO_OFFSET & 15) * unit + bias
    return float_pairs(scale_words, column, STORED, DTYPE), zero


@gluon.jit
def awq_codes(codes: gl.shared_memory_descriptor, SIDE: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """`codes` is [inputs, halves of words]. A transposing read gives a thread the same half for k and for k + 1."""
    EIGHTS: gl.constexpr = codes.shape[0] // 8
    BYTES: gl.constexpr = gl.BlockedLayout([2, 1, 1], [4, 1, 8], [1, 2, 2], [0, 2, 1])  # two warps read the same halves
    halves = codes.slice(SIDE * 16, 16, dim=1).load(gl.SliceLayout(1, BYTES))[:, None, :]
    even, odd = gl.split(halves.broadcast_to(EIGHTS * 8, 2, 16).reshape(EIGHTS, 4, 2, 32).permute(0, 3, 1, 2))
    pairs = gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [even, odd], gl.int32, True, 1)
    pairs >>= gl.arange(0, 32, gl.SliceLayout(0, gl.SliceLayout(2, pairs.type.layout)))[None, :, None] // 16 * 8
    pairs = gl.join(pairs, pairs if DTYPE == gl.float16 else pairs >> 4)
    return gl.convert_layout(pairs.permute(0, 1, 3, 2).reshape(EIGHTS, 64, 4), PAIRS, assert_trivial=True)


@gluon.jit
def gptq_codes(codes: gl.shared_memory_descriptor, SIDE: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """`codes` is [eights of inputs, columns]. Four threads read a word, and each takes a byte, as in unpack/gptq.py."""
    words = codes.slice(SIDE * 64, 64, dim=1).load(gl.SliceLayout(2, PAIRS))[:, :, None]
    words, byte = gl.broadcast(words, gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, PAIRS)))[None, None, :])
    if DTYPE == gl.float16:
        pairs = pick_bytes(words, words, byte * 0x1111)
    else:
        pairs = pick_bytes(words, words * 0, 0x4440 + byte) * 0x1001
    return pairs


@gluon.jit
def unpack(
    ring: gl.tuple, stage: gl.tensor, group: gl.tuple, START: gl.constexpr, INPUTS: gl.constexpr, SIDE: gl.constexpr,
    FORMAT: gl.constexpr, MMA: gl.constexpr,
) -> gl.tensor:
    """[64, INPUTS] weights, from the stage's input START on. Row 16w + 8h + r of them is place 16w + 2r + h."""
    DTYPE: gl.constexpr = ring[0].dtype
    scale, zero = group
    if FORMAT == "awq":
        pairs = awq_codes(ring[1].index(stage).slice(START, INPUTS), SIDE, DTYPE)
    else:
        pairs = gptq_codes(ring[1].index(stage).slice(START // 8, INPUTS // 8), SIDE, DTYPE)
    unit, bias = unit_and_bias(FORMAT, DTYPE)
    pairs = mask_and_set(pairs, unit * 15, bias)
    if FORMAT == "float-zeros":  # a fraction would be lost beside the bias, so the two are taken off apart
        pairs = subtract(pairs, bias, DTYPE)
    pairs = multiply(subtract(pairs, zero, DTYPE), scale, scale, DTYPE)
    floats = gl.join(low_half(pairs, DTYPE), low_half(pairs >> 16, DTYPE))
    floats = floats.reshape(INPUTS // 8, 4, 8, 2, 8).permute(1, 3, 2, 0, 4).reshape(64, INPUTS)
    return gl.convert_layout(floats, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
