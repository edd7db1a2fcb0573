"""A tile holds its 128 columns in an order that suits the packed words. A *place* is a position in that order.

The first consumer has the first 64 places, and each of its threads two neighbouring ones.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def column_of(place: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    """An AWQ word has columns 0 2 4 6 in one half and 1 3 5 7 in the other. Each consumer takes a byte of each half."""
    if FORMAT == "awq":
        consumer, word, half, nibble = place // 64, place % 64 // 4, place // 2 % 2, place % 2
        place = word * 8 + consumer * 4 + nibble * 2 + half
    return place
