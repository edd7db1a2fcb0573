"""A tile holds its 128 columns in an order that suits the packed words. A *place* is a position in that order.

Each side of a tile has 64 places, and each thread two neighbouring ones of a side.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def column_of(place: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    """An AWQ word has columns 0 2 4 6 in one half and 1 3 5 7 in the other. A thread takes one byte of a half."""
    if FORMAT == "awq":
        side, byte, word, half, nibble = place // 64, place // 32 % 2, place // 4 % 8, place // 2 % 2, place % 2
        place = side * 64 + word * 8 + byte * 4 + nibble * 2 + half
    return place


@gluon.jit
def in_column_order(values: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    """Turns one side's [rows, places] into [rows, columns]."""
    if FORMAT == "awq":
        values = values.reshape(values.shape[0], 2, 8, 2, 2).permute(0, 2, 1, 4, 3).reshape(values.shape[0], 64)
    return values
