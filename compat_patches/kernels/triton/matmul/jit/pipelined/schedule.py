"""Divides the tiles' steps evenly among the programs (stream-K).

The first `data_parallel_tiles` go to the programs in turn. The steps of the others are laid end to end, and cut into
one equal stretch for each of the first `stream_k_programs`. A *piece* is the part of one tile that one program takes:

    tiles     | 0           | 1           | 2           |
    programs  | 0       | 1        | 2       | 3        |

epilogue.py adds up the pieces of a tile, and explains `reduce_group`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class Job(NamedTuple):
    tiles: gl.tensor
    steps: gl.tensor  # in each tile
    data_parallel_tiles: gl.tensor
    stream_k_programs: gl.tensor
    reduce_group: gl.tensor


class Piece(NamedTuple):
    tile: gl.tensor
    first: gl.tensor
    last: gl.tensor  # the step after its last


@gluon.jit
def stretch_of(job: gl.tuple) -> "tuple[gl.tensor, gl.tensor, gl.tensor]":
    """How many whole tiles this program takes, and where its stretch of the shared steps begins and ends."""
    program, sharing = gl.program_id(0), job.stream_k_programs
    shared = (job.tiles - job.data_parallel_tiles) * job.steps
    begin, end = gl.minimum(program, sharing) * shared // sharing, gl.minimum(program + 1, sharing) * shared // sharing
    return gl.cdiv(job.data_parallel_tiles - program, gl.num_programs(0)), begin, end


@gluon.jit
def count_pieces(job: gl.tuple) -> gl.tensor:
    own, begin, end = stretch_of(job)
    return own + gl.where(end > begin, (end - 1) // job.steps - begin // job.steps + 1, 0)


@gluon.jit
def piece_at(index: gl.tensor, job: gl.tuple) -> gl.tuple:
    """The shared tiles come last to first, so that waiting comes last."""
    own, begin, end = stretch_of(job)
    if index < own:
        tile, first, last = gl.program_id(0) + index * gl.num_programs(0), job.steps * 0, job.steps
    else:
        shared = (end - 1) // job.steps - (index - own)
        tile, first = job.data_parallel_tiles + shared, gl.maximum(begin - shared * job.steps, 0)
        last = gl.minimum(end - shared * job.steps, job.steps)
    return Piece(tile, first, last)


@gluon.jit
def first_program_of(tile: gl.tensor, job: gl.tuple) -> gl.tensor:
    """The program that takes the first step of a shared tile."""
    before, shared = (tile - job.data_parallel_tiles) * job.steps, (job.tiles - job.data_parallel_tiles) * job.steps
    return ((before + 1) * job.stream_k_programs - 1) // shared
