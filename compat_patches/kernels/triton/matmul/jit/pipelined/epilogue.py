"""Stores one side of a tile. If programs share the tile, they first add up its pieces, always in the same order.

A program writes its partial sums to scratch memory, and raises a flag for each reader. There are two ways to read:

- The program with the tile's last step reads them all. It waits only for programs that were started before it.
- Where every shared tile has `team` programs to itself, up to four of them read a quarter of the rows each. They wait
  for their neighbours too, so the GPU must have room for one team at a time. Elsewhere `team` is 0.

A program writes before it waits. So neither way can deadlock, provided that programs start in the order of their
numbers. CUDA does not promise that, but its GPUs do so, and stream-K kernels generally rely on it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .columns import column_of, in_column_order
from .renamed import barrier
from .ring import ONE_EACH
from .schedule import corner_of, first_sharer

# A flag holds this while its partial sums wait to be read, so scratch memory needs no clearing. Half of it is a
# signalling NaN, which no sum produces.
WRITTEN = gl.constexpr(0x7FA6D2B9_51C8E437)
MOST_READERS = gl.constexpr(4)


@gluon.jit
def flatten(sums: gl.tensor) -> gl.tensor:
    """[places, rows] in the order of the threads' registers, eight rows after another. They move in whole lines so."""
    ROWS: gl.constexpr = sums.shape[1]
    sums = sums.reshape(4, 2, 8, ROWS // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(64 * ROWS)
    return gl.convert_layout(sums, gl.BlockedLayout([4], [32], [4], [0]), assert_trivial=True)


@gluon.jit
def pass_on(sums: gl.tensor, results: gl.tuple, own: gl.tuple, job: gl.tuple, SIDE: gl.constexpr) -> None:
    """Writes the flat sums of the piece `own`, if another program needs them."""
    tile, _first, last = own
    scratch, team = gl.multiple_of(results[1], 16), team_of(tile, job)
    if (team > 0) | (last < job[1]):
        start = partial_sums_of(scratch, gl.program_id(0), sums.shape[0], SIDE)
        gl.store(start + gl.arange(0, sums.shape[0], sums.type.layout), sums)
        barrier()
        reader, PARTS = gl.arange(0, 128, ONE_EACH), min(MOST_READERS, sums.shape[0] // 512)
        raise_flags(flag_of(scratch, gl.program_id(0), reader, SIDE), reader < gl.maximum(gl.minimum(team, PARTS), 1))


@gluon.jit
def finish(
    sums: gl.tensor, results: gl.tuple, own: gl.tuple, job: gl.tuple, M: gl.tensor, N: gl.tensor, SIDE: gl.constexpr,
    FORMAT: gl.constexpr,
) -> None:
    """Adds up and stores whatever part of the tile falls to this program."""
    SIZE: gl.constexpr = sums.shape[0]
    PARTS: gl.constexpr = min(MOST_READERS, SIZE // 512)  # of eight rows or more
    tile, first, last = own
    scratch, team, thread = gl.multiple_of(results[1], 16), team_of(tile, job), gl.arange(0, 128, ONE_EACH)
    top, left = corner_of(tile, M, SIZE // 64)
    if team > 0:
        reader = gl.program_id(0) % team
        leader = gl.program_id(0) - reader
        if reader < PARTS:
            await_flags(flag_of(scratch, leader + thread, reader, SIDE), thread < team)
            for part in range(reader, PARTS, team):
                within = part * (SIZE // PARTS) + gl.arange(0, SIZE // PARTS, sums.type.layout)
                total = sum_of_team(partial_sums_of(scratch, leader, SIZE, SIDE) + within, 2 * SIZE, team)
                store(total, results, top + part * (SIZE // PARTS // 64), left, M, N, SIDE, FORMAT)
    elif last == job[1]:
        if first > 0:
            earliest = first_sharer(tile, job)
            await_flags(flag_of(scratch, earliest + thread, 0, SIDE), earliest + thread < gl.program_id(0))
            for program in range(earliest, gl.program_id(0)):
                start = partial_sums_of(scratch, program, SIZE, SIDE)
                sums += gl.load(start + gl.arange(0, SIZE, sums.type.layout), cache_modifier=".cg")
        store(sums, results, top, left, M, N, SIDE, FORMAT)


@gluon.jit
def team_of(tile: gl.tensor, job: gl.tuple) -> gl.tensor:
    _tiles, _steps, whole, _sharers, team = job
    return gl.where(tile < whole, 0, team)


@gluon.jit
def sum_of_team(partials: gl.tensor, stride: gl.constexpr, team: gl.tensor) -> gl.tensor:
    total = gl.full(partials.shape, 0.0, gl.float32, partials.type.layout)
    for first in range(0, team, 4):
        for i in gl.static_range(4):  # unrolled, so that the loads wait together
            total += gl.load(partials + (first + i) * stride, first + i < team, 0.0, cache_modifier=".cg")
    return total


@gluon.jit
def store(
    sums: gl.tensor, results: gl.tuple, top: gl.tensor, left: gl.tensor, M: gl.tensor, N: gl.tensor, SIDE: gl.constexpr,
    FORMAT: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = sums.shape[0] // 64
    out, _scratch, bias, has_bias = results
    out, N = gl.multiple_of(out, 16), N // 32 * 32  # tells the compiler that wide stores are aligned
    sums = sums.reshape(ROWS // 8, 4, 8, 4, 2, 2).permute(0, 3, 5, 1, 2, 4).reshape(ROWS, 64)  # [rows, places]
    if has_bias != 0:
        own = left + column_of(SIDE * 64 + gl.arange(0, 64, gl.SliceLayout(0, sums.type.layout)), FORMAT)
        sums += gl.load(bias + own, own < N, 0.0).to(gl.float32)[None, :]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    values = gl.convert_layout(in_column_order(sums.to(out.dtype.element_ty), FORMAT), LAYOUT)
    row = top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = left + SIDE * 64 + gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(out + (row * N + column), values, (row < M) & (column < N))


@gluon.jit
def flag_of(scratch: gl.tensor, writer: gl.tensor, reader: gl.tensor, SIDE: gl.constexpr) -> gl.tensor:
    return (scratch.to(gl.pointer_type(gl.int64)) + (2 * writer + SIDE) * MOST_READERS + reader).to(gl.int64)


@gluon.jit
def partial_sums_of(scratch: gl.tensor, writer: gl.tensor, SIZE: gl.constexpr, SIDE: gl.constexpr) -> gl.tensor:
    """Scratch has 128 bytes for each program's flags, and then both sides' sums for each program."""
    return scratch + gl.num_programs(0) * 32 + (2 * writer + SIDE) * SIZE


@gluon.jit
def raise_flags(flags: gl.tensor, live: gl.tensor) -> None:
    gl.inline_asm_elementwise(
        "{.reg .pred p; setp.ne.s32 p, $2, 0; @p st.release.gpu.b64 [$1], $3;}",
        "=r,l,r,l", [flags, live.to(gl.int32), gl.full_like(flags, WRITTEN)], gl.int32, False, 1,
    )


@gluon.jit
def await_flags(flags: gl.tensor, live: gl.tensor) -> None:
    """Each live thread waits for one flag, and clears it."""
    gl.inline_asm_elementwise(
        "{.reg .pred p; .reg .b64 seen; setp.eq.s32 p, $2, 0; @p bra DONE;"
        " WAIT: ld.acquire.gpu.b64 seen, [$1]; setp.ne.b64 p, seen, $3; @p bra WAIT; st.b64 [$1], 0; DONE: }",
        "=r,l,r,l", [flags, live.to(gl.int32), gl.full_like(flags, WRITTEN)], gl.int32, False, 1,
    )
    barrier()
