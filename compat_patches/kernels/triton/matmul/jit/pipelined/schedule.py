"""Divides the tiles' steps evenly among the programs (stream-K). A `job` is (tiles, steps, whole, sharers, team).

The first `whole` tiles go to the programs in turn. The steps of the others are laid end to end, and cut into one equal
stretch for each of the first `sharers` programs. A *piece* is the part of one tile that one program takes:

    tiles     | 0           | 1           | 2           |
    programs  | 0       | 1        | 2       | 3        |

epilogue.py adds up the pieces of a tile, and explains `team`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def stretch_of(job: gl.tuple) -> "tuple[gl.tensor, gl.tensor, gl.tensor]":
    """How many whole tiles this program takes, and where its stretch of the shared steps begins and ends."""
    tiles, steps, whole, sharers, _team = job
    program, shared = gl.program_id(0), (tiles - whole) * steps
    begin, end = gl.minimum(program, sharers) * shared // sharers, gl.minimum(program + 1, sharers) * shared // sharers
    return gl.cdiv(whole - program, gl.num_programs(0)), begin, end


@gluon.jit
def count_pieces(job: gl.tuple) -> gl.tensor:
    own, begin, end = stretch_of(job)
    return own + gl.where(end > begin, (end - 1) // job[1] - begin // job[1] + 1, 0)


@gluon.jit
def piece(index: gl.tensor, job: gl.tuple) -> "tuple[gl.tensor, gl.tensor, gl.tensor]":
    """(tile, first step, step after the last). The shared tiles come last to first, so that waiting comes last."""
    _tiles, steps, whole, _sharers, _team = job
    own, begin, end = stretch_of(job)
    if index < own:
        tile, first, last = gl.program_id(0) + index * gl.num_programs(0), steps * 0, steps
    else:
        shared = (end - 1) // steps - (index - own)
        tile, first = whole + shared, gl.maximum(begin - shared * steps, 0)
        last = gl.minimum(end - shared * steps, steps)
    return tile, first, last


@gluon.jit
def first_sharer(tile: gl.tensor, job: gl.tuple) -> gl.tensor:
    """The program that takes the first step of a shared tile."""
    tiles, steps, whole, sharers, _team = job
    return (((tile - whole) * steps + 1) * sharers - 1) // ((tiles - whole) * steps)


@gluon.jit
def corner_of(tile: gl.tensor, M: gl.tensor, BLOCK_M: gl.constexpr) -> "tuple[gl.tensor, gl.tensor]":
    """Its first row and column. Tiles of the same columns are neighbours, so that L2 serves their weights."""
    return tile % gl.cdiv(M, BLOCK_M) * BLOCK_M, tile // gl.cdiv(M, BLOCK_M) * 128
