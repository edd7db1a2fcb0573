"""Finds a tile's rows and its weight. These are as in matmul.py, or as in grouped.py with TABLE and with MOE.

With MOE, a row is a place in the list of slots sorted by expert, and `blocks` lists the blocks that have work.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..table import bias_in_table, find_part, operand_in_table
from .schedule import Job

# The arguments on whose values no kernel is specialised. Without MOE, the first two are not tensors but zeros.
NUMBERS = [
    "routing", "blocks", "M", "has_bias", "N0", "N1", "N2", "K", "experts", "slots_per_row", "data_parallel_tiles",
    "stream_k_programs", "reduce_group",
]


class Problem(NamedTuple):
    """The arguments of a launch."""

    x: gl.tensor
    out: gl.tensor
    scratch: gl.tensor
    weight: gl.tuple
    bias: gl.tensor
    routing: gl.tensor
    blocks: gl.tensor
    M: gl.tensor
    has_bias: gl.tensor
    widths: gl.tuple  # of the three parts
    K: gl.tensor
    experts: gl.tensor
    slots_per_row: gl.tensor


class Tile(NamedTuple):
    top: gl.tensor
    bottom: gl.tensor  # the rows end here at the latest
    left: gl.tensor  # within its weight
    N: gl.tensor  # of its weight
    K: gl.tensor
    first_column: gl.tensor  # of its weight, in the output
    weight: gl.tuple
    bias: gl.tensor


@gluon.jit
def column_tiles(problem: gl.tuple, META: gl.constexpr) -> gl.tensor:
    N0, N1, N2 = problem.widths
    return gl.cdiv(N0, 128) + gl.cdiv(N1, 128) + gl.cdiv(N2, 128) if META.TABLE else gl.cdiv(N0, 128)


@gluon.jit
def job_for(
    problem: gl.tuple, data_parallel_tiles: gl.tensor, stream_k_programs: gl.tensor, reduce_group: gl.tensor,
    META: gl.constexpr,
) -> gl.tuple:
    if META.MOE:  # the host cannot count these, so none is shared
        tiles = gl.load(problem.blocks) * column_tiles(problem, META)
        job = Job(tiles, problem.K // META.BLOCK_K, tiles, gl.to_tensor(1), gl.to_tensor(0))
    else:
        tiles = gl.cdiv(problem.M, META.BLOCK_M) * column_tiles(problem, META)
        job = Job(tiles, problem.K // META.BLOCK_K, data_parallel_tiles, stream_k_programs, reduce_group)
    return job


@gluon.jit
def locate(number: gl.tensor, problem: gl.tuple, META: gl.constexpr) -> gl.tuple:
    """Tiles of the same weight are neighbours, so that L2 serves it."""
    if META.MOE:
        each = column_tiles(problem, META)
        block, across = problem.blocks + 1 + number // each * 3, number % each
        expert, top = gl.load(block), gl.load(block + 1)
        bottom = top + gl.load(block + 2)
    else:
        down = gl.cdiv(problem.M, META.BLOCK_M)
        expert, top, bottom, across = 0, number % down * META.BLOCK_M, problem.M, number // down
    N0, N1, N2 = problem.widths
    if META.TABLE:
        part, across, N, first_column = find_part(across, N0, N1, N2, 128, 32)
        row, weight = (part * problem.experts + expert) * (META.OPERANDS + 1), ()
        for index in gl.static_range(META.OPERANDS):
            weight += (operand_in_table(problem.weight[index], row, index, META),)
        bias = bias_in_table(problem.bias, row, META)
        tile = Tile(top, bottom, across * 128, N, problem.K, first_column, weight, bias)
    else:
        tile = Tile(top, bottom, across * 128, N0, problem.K, gl.to_tensor(0), problem.weight, problem.bias)
    return tile


@gluon.jit
def slots_of(row: gl.tensor, tile: gl.tuple, problem: gl.tuple, META: gl.constexpr) -> gl.tensor:
    """The rows of the output."""
    if META.MOE:
        row = gl.load(problem.routing + row, row < tile.bottom, 0)
    return row


@gluon.jit
def column_of(place: gl.tensor, META: gl.constexpr) -> gl.tensor:
    return META.column_of(place) if META.REORDERS_COLUMNS else place
