"""Divides the tiles' steps evenly among the programs (stream-K), and adds up the sums of a tile that several share.

The first `whole` tiles go to the programs in turn. The steps of the others are laid end to end, and cut into one equal
stretch for each of the first `sharers` programs. A *piece* is the part of one tile that one program takes:

    tiles     | 0           | 1           | 2           |
    programs  | 0       | 1        | 2       | 3        |

The program with a tile's last step finishes it: it waits for the others' partial sums, and adds them in a fixed order.
That cannot deadlock. It waits only for programs that were started before it, and they write before they wait.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device import triton_release

barrier = gl.barrier if (triton_release() or ()) >= (3, 7) else gl.thread_barrier

# A flag holds this while its partial sums wait to be read, so scratch memory needs no clearing. Half of it is a
# signalling NaN, which no sum produces.
WRITTEN = gl.constexpr(0x7FA6D2B9_51C8E437)


@gluon.jit
def stretch_of(job: gl.tuple, steps: gl.tensor) -> "tuple[gl.tensor, gl.tensor, gl.tensor]":
    """How many whole tiles this program takes, and where its stretch of the shared steps begins and ends."""
    tiles, whole, sharers = job
    program, shared = gl.program_id(0), (tiles - whole) * steps
    begin, end = gl.minimum(program, sharers) * shared // sharers, gl.minimum(program + 1, sharers) * shared // sharers
    return gl.cdiv(whole - program, gl.num_programs(0)), begin, end


@gluon.jit
def count_pieces(job: gl.tuple, steps: gl.tensor) -> gl.tensor:
    own, begin, end = stretch_of(job, steps)
    return own + gl.where(end > begin, (end - 1) // steps - begin // steps + 1, 0)


@gluon.jit
def piece(index: gl.tensor, job: gl.tuple, steps: gl.tensor) -> "tuple[gl.tensor, gl.tensor, gl.tensor]":
    """(tile, first step, step after the last). The shared tiles come last to first, so that waiting comes last."""
    own, begin, end = stretch_of(job, steps)
    if index < own:
        tile, first, last = gl.program_id(0) + index * gl.num_programs(0), steps * 0, steps
    else:
        shared = (end - 1) // steps - (index - own)
        tile, first = job[1] + shared, gl.maximum(begin - shared * steps, 0)
        last = gl.minimum(end - shared * steps, steps)
    return tile, first, last


@gluon.jit
def flag_of(scratch: gl.tensor, program: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    return scratch.to(gl.pointer_type(gl.int64)) + 2 * program + CONSUMER


@gluon.jit
def partial_sums_of(scratch: gl.tensor, program: gl.tensor, like: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    """Scratch holds two flags for each program, padded to 128 bytes, and then two consumers' sums for each."""
    start = gl.cdiv(gl.num_programs(0), 8) * 32 + (2 * program + CONSUMER) * like.shape[0]
    return scratch + start + gl.arange(0, like.shape[0], like.type.layout)


@gluon.jit
def pass_on(sums: gl.tensor, scratch: gl.tensor, CONSUMER: gl.constexpr) -> None:
    gl.store(partial_sums_of(scratch, gl.program_id(0), sums, CONSUMER), sums)
    barrier()
    gl.atomic_xchg(flag_of(scratch, gl.program_id(0), CONSUMER), WRITTEN, sem="release")


@gluon.jit
def add_earlier_pieces(
    sums: gl.tensor, scratch: gl.tensor, tile: gl.tensor, job: gl.tuple, steps: gl.tensor, CONSUMER: gl.constexpr
) -> gl.tensor:
    tiles, whole, sharers = job
    earliest = (((tile - whole) * steps + 1) * sharers - 1) // ((tiles - whole) * steps)
    other = earliest + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    # Each of the first threads waits for one flag, and clears it.
    gl.inline_asm_elementwise(
        "{.reg .pred p; .reg .b64 seen; setp.eq.s32 p, $2, 0; @p bra DONE;"
        " WAIT: ld.acquire.gpu.b64 seen, [$1]; setp.ne.b64 p, seen, $3; @p bra WAIT; st.b64 [$1], 0; DONE: }",
        "=r,l,r,l",
        [
            flag_of(scratch, other, CONSUMER).to(gl.int64), (other < gl.program_id(0)).to(gl.int32),
            gl.full_like(other, WRITTEN, dtype=gl.int64),
        ],
        gl.int32, False, 1,
    )
    barrier()
    for program in range(earliest, gl.program_id(0)):
        sums += gl.load(partial_sums_of(scratch, program, sums, CONSUMER), cache_modifier=".cg")
    return sums
