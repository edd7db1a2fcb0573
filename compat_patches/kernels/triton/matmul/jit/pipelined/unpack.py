"""Turns one side of a stage into the tensor cores' left operand, within each thread's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....language.gluon import PLACES
from ....language.half2 import low_half
from .tiles import column_of


@gluon.jit
def read_group(
    ring: gl.tuple, stage: gl.tensor, tile: gl.tuple, step: gl.tensor, START: gl.constexpr, SIDE: gl.constexpr,
    META: gl.constexpr,
) -> gl.tuple:
    """What the format needs to decode the run from the stage's input START on."""
    run, words = stage * (META.BLOCK_K // META.SPAN) + START // META.SPAN, ()
    for kind in gl.static_range(META.SIDE_WORDS):
        words += (ring.side_words[kind].index(run).slice(SIDE * 64, 64).load(PLACES)[None, :, None],)
    column = column_of(SIDE * 64 + gl.arange(0, 64, PLACES), META)[None, :, None]
    return META.read_group(words, tile, column, step * META.BLOCK_K + START, META)


@gluon.jit
def unpack(
    ring: gl.tuple, stage: gl.tensor, group: gl.tuple, START: gl.constexpr, INPUTS: gl.constexpr, SIDE: gl.constexpr,
    MMA: gl.constexpr, META: gl.constexpr,
) -> gl.tensor:
    """[64, INPUTS] weights, from the stage's input START on. Row 16w + 8h + r of them is place 16w + 2r + h."""
    pairs = META.decode(META.read_pairs(ring.codes.index(stage), START, INPUTS, SIDE, META), group, START, META)
    floats = gl.join(low_half(pairs, META.DTYPE), low_half(pairs >> 16, META.DTYPE))
    floats = floats.reshape(INPUTS // 8, 4, 8, 2, 8).permute(1, 3, 2, 0, 4).reshape(64, INPUTS)
    return gl.convert_layout(floats, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
