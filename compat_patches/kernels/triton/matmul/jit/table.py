"""Finds a weight through a table of addresses, which weight_table.py writes.

The table has a row for each part and expert, with an entry for each of the OPERANDS and one for the bias. An entry is
the tensor's distance from the table. Its unit is 16 bytes, so the compiler knows the alignment. Only a scalar's is one
element: stacked experts keep theirs side by side. A kernel gets the table under each tensor's type.
"""

import triton
import triton.language as tl

from ...language.tile_ops import address_in_table


@triton.jit
def find_part(
    tile: tl.tensor, N0: tl.tensor, N1: tl.tensor, N2: tl.tensor, BLOCK_N: tl.constexpr, N_ALIGN: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]":
    """Each part has whole tiles of columns. Gives the part, the tile within it, its width and its first column."""
    tiles0, tiles1 = tl.cdiv(N0, BLOCK_N), tl.cdiv(N1, BLOCK_N)
    past0, past1 = (tile >= tiles0).to(tl.int32), (tile >= tiles0 + tiles1).to(tl.int32)
    tile -= past0 * tiles0 + past1 * tiles1
    N = (N0 + past0 * (N1 - N0) + past1 * (N2 - N1)) // N_ALIGN * N_ALIGN
    return past0 + past1, tile, N, (past0 * N0 + past1 * N1) // N_ALIGN * N_ALIGN


@triton.jit
def operand_in_table(table: tl.tensor, row: tl.tensor, INDEX: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """SCALARS has a bit for each operand."""
    if META.value.SCALARS // 2**INDEX % 2 == 1:
        table += tl.load(table.to(tl.pointer_type(tl.int64)) + row + INDEX)
    elif INDEX < META.value.OPERANDS:
        table = address_in_table(table, row + INDEX)
    return table


@triton.jit
def bias_in_table(table: tl.tensor, row: tl.tensor, META: tl.constexpr) -> tl.tensor:
    return address_in_table(table, row + META.value.OPERANDS)
