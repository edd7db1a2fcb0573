"""Stores one side of a tile. If programs share the tile, they first add up its pieces, always in the same order.

A program writes its partial sums to scratch memory, and raises a flag for each reader. There are two ways to read:

- The program with the tile's last step reads them all. It waits only for programs that were started before it.
- Where every shared tile has `reduce_group` programs to itself, up to four of them read a quarter of the rows each.
  They wait for their neighbours too, so the GPU must have room for one group at a time. Elsewhere `reduce_group` is 0.

A program writes before it waits. So neither way can deadlock, provided that programs start in the order of their
numbers. CUDA does not promise that, but its GPUs do so.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .renamed import barrier
from .ring import ONE_EACH
from .schedule import first_program_of
from .tiles import column_of, slots_of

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


@gluon.constexpr_function
def count_parts(size: int) -> int:
    """Into how many parts a group cuts one side's flat sums. Each has eight rows or more."""
    return min(int(MOST_READERS.value), size // 512)


@gluon.jit
def pass_on(sums: gl.tensor, problem: gl.tuple, piece: gl.tuple, job: gl.tuple, SIDE: gl.constexpr) -> None:
    """Writes the piece's flat sums, if another program needs them."""
    scratch, group = gl.multiple_of(problem.scratch, 16), reduce_group_of(piece, job)
    if (group > 0) | (piece.last < job.steps):
        start = partial_sums_of(scratch, gl.program_id(0), sums.shape[0], SIDE)
        gl.store(start + gl.arange(0, sums.shape[0], sums.type.layout), sums)
        barrier()
        reader, readers = gl.arange(0, 128, ONE_EACH), gl.maximum(gl.minimum(group, count_parts(sums.shape[0])), 1)
        raise_flags(flag_of(scratch, gl.program_id(0), reader, SIDE), reader < readers)


@gluon.jit
def finish(
    sums: gl.tensor, problem: gl.tuple, tile: gl.tuple, piece: gl.tuple, job: gl.tuple, SIDE: gl.constexpr,
    META: gl.constexpr,
) -> None:
    """Adds up and stores whatever part of the tile falls to this program."""
    SIZE: gl.constexpr = sums.shape[0]
    PARTS: gl.constexpr = count_parts(SIZE)
    scratch, group = gl.multiple_of(problem.scratch, 16), reduce_group_of(piece, job)
    thread = gl.arange(0, 128, ONE_EACH)
    if group > 0:
        reader = gl.program_id(0) % group
        leader = gl.program_id(0) - reader
        if reader < PARTS:
            await_flags(flag_of(scratch, leader + thread, reader, SIDE), thread < group)
            for part in range(reader, PARTS, group):
                within = part * (SIZE // PARTS) + gl.arange(0, SIZE // PARTS, sums.type.layout)
                total = sum_of_group(partial_sums_of(scratch, leader, SIZE, SIDE) + within, 2 * SIZE, group)
                store(total, problem, tile, tile.top + part * (SIZE // PARTS // 64), SIDE, META)
    elif piece.last == job.steps:
        if piece.first > 0:
            earliest = first_program_of(piece.tile, job)
            await_flags(flag_of(scratch, earliest + thread, 0, SIDE), earliest + thread < gl.program_id(0))
            for program in range(earliest, gl.program_id(0)):
                start = partial_sums_of(scratch, program, SIZE, SIDE)
                sums += gl.load(start + gl.arange(0, SIZE, sums.type.layout), cache_modifier=".cg")
        store(sums, problem, tile, tile.top, SIDE, META)


@gluon.jit
def reduce_group_of(piece: gl.tuple, job: gl.tuple) -> gl.tensor:
    return gl.where(piece.tile < job.data_parallel_tiles, 0, job.reduce_group)


@gluon.jit
def sum_of_group(partials: gl.tensor, stride: gl.constexpr, group: gl.tensor) -> gl.tensor:
    """As `sum_partials` in split_k.py, which cannot give its tensors the layout that Gluon asks for."""
    total = gl.full(partials.shape, 0.0, gl.float32, partials.type.layout)
    for first in range(0, group, 4):
        for i in gl.static_range(4):  # unrolled, so that the loads wait together
            total += gl.load(partials + (first + i) * stride, first + i < group, 0.0, cache_modifier=".cg")
    return total


@gluon.jit
def store(
    sums: gl.tensor, problem: gl.tuple, tile: gl.tuple, top: gl.tensor, SIDE: gl.constexpr, META: gl.constexpr
) -> None:
    ROWS: gl.constexpr = sums.shape[0] // 64
    N0, N1, N2 = problem.widths
    out, N = gl.multiple_of(problem.out, 16), tile.N // 32 * 32  # tells the compiler that wide stores are aligned
    sums = sums.reshape(ROWS // 8, 4, 8, 4, 2, 2).permute(0, 3, 5, 1, 2, 4).reshape(ROWS, 64)  # [rows, places]
    own = tile.left + column_of(SIDE * 64 + gl.arange(0, 64, gl.SliceLayout(0, sums.type.layout)), META)
    if META.SCALES_COLUMNS:
        operands = tile.weight + (tile.weight[0],) * (6 - META.OPERANDS)
        sums *= META.column_scales(*operands, own, own < N, META)[None, :]
    if problem.has_bias != 0:
        sums += gl.load(tile.bias + own, own < N, 0.0).to(gl.float32)[None, :]
    values = sums.to(META.DTYPE)
    if META.REORDERS_COLUMNS:
        values = META.in_column_order(values)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    values = gl.convert_layout(values, LAYOUT)
    row = top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = tile.left + SIDE * 64 + gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))[None, :]
    slot, width = slots_of(row, tile, problem, META), (N0 + N1 + N2) // 32 * 32 if META.TABLE else N
    if META.MOE:
        slot = slot.to(gl.int64)
    gl.store(out + (slot * width + tile.first_column + column), values, (row < tile.bottom) & (column < N))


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
