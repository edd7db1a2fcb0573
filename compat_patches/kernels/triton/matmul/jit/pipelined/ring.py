"""The stages in shared memory, and the copies with which the threads fill them."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .renamed import copy
from .tiles import column_of, slots_of

ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # 128 things over 128 threads
X_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16))  # swizzled, so that the rows of one read lie in different banks


class Ring(NamedTuple):
    x: gl.shared_memory_descriptor  # [stages, BLOCK_M, BLOCK_K]
    codes: gl.shared_memory_descriptor  # [stages, CODE_ROWS, CODE_COLUMNS]
    side_words: gl.tuple  # for each kind, [stages * runs, 128 places]


class Block(NamedTuple):
    """The first step's part of a matrix, 16 bytes for a thread at a time."""

    pointers: gl.tensor
    live: gl.tensor  # a masked copy writes zeros. Reading the last row again would queue all programs at one line of L2
    step: gl.tensor


@gluon.jit
def allocate_ring(META: gl.constexpr) -> gl.tuple:
    x = gl.allocate_shared_memory(META.DTYPE, [META.NUM_STAGES, META.BLOCK_M, META.BLOCK_K], X_LAYOUT)
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(META.CODE_SWIZZLE, META.CODE_BITS)
    codes = gl.allocate_shared_memory(META.CODE_DTYPE, [META.NUM_STAGES, META.CODE_ROWS, META.CODE_COLUMNS], LAYOUT)
    RUNS: gl.constexpr = META.NUM_STAGES * META.BLOCK_K // META.SPAN
    side_words = ()
    for _ in gl.static_range(META.SIDE_WORDS):
        side_words += (gl.allocate_shared_memory(gl.int32, [RUNS, 128], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    return Ring(x, codes, side_words)


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, BITS: gl.constexpr) -> "tuple[gl.tensor, gl.tensor]":
    VECTOR: gl.constexpr = 128 // BITS
    ACROSS: gl.constexpr = min(8, COLUMNS // VECTOR)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    row, column = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return row[:, None], column[None, :]


@gluon.jit
def x_block(tile: gl.tuple, problem: gl.tuple, META: gl.constexpr) -> gl.tuple:
    row, k = indices(META.BLOCK_M, META.BLOCK_K, 16)
    row += tile.top
    K, source = problem.K // META.BLOCK_K * META.BLOCK_K, slots_of(row, tile, problem, META)
    if META.MOE:
        source = (source // problem.slots_per_row).to(gl.int64)
    return Block(problem.x + (source * K + k), (row < tile.bottom) & (k < K), gl.to_tensor(META.BLOCK_K))


@gluon.jit
def code_corner(tile: gl.tuple, step: gl.tensor, META: gl.constexpr) -> "tuple[gl.tensor, gl.tensor]":
    """The row and column of the matrix of codes at which a step's block begins."""
    if META.K_AXIS == 0:
        row, column = step * META.CODE_ROWS, tile.left // 128 * META.CODE_COLUMNS
    else:
        row, column = tile.left // 128 * META.CODE_ROWS, step * META.CODE_COLUMNS
    return row, column


@gluon.jit
def code_matrix(tile: gl.tuple, K: gl.tensor, META: gl.constexpr) -> gl.tuple:
    """Its start, height and width, and how far a step moves. The compiler can see what divides them."""
    if META.K_AXIS == 0:
        height, width = K // META.BLOCK_K * META.CODE_ROWS, tile.N // 32 * (META.CODE_COLUMNS // 4)
        step = META.CODE_ROWS * width
    else:
        height, width = tile.N // 32 * (META.CODE_ROWS // 4), K // META.BLOCK_K * META.CODE_COLUMNS
        step = gl.to_tensor(META.CODE_COLUMNS)
    return tile.weight[0].to(gl.pointer_type(META.CODE_DTYPE)), height, width, step


@gluon.jit
def code_block(tile: gl.tuple, problem: gl.tuple, META: gl.constexpr) -> gl.tuple:
    codes, height, width, step = code_matrix(tile, problem.K, META)
    top, left = code_corner(tile, 0, META)
    row, column = indices(META.CODE_ROWS, META.CODE_COLUMNS, META.CODE_BITS)
    row, column = top + row, left + column
    return Block(codes + (row * width + column), (row < height) & (column < width), step)


@gluon.jit
def copy_block(target: gl.shared_memory_descriptor, block: gl.tuple, step: gl.tensor) -> None:
    copy(target, block.pointers + step * block.step, block.live)


@gluon.jit
def side_words_at(tile: gl.tuple, k: gl.tensor, META: gl.constexpr) -> gl.tuple:
    column = gl.minimum(tile.left + column_of(gl.arange(0, 128, ONE_EACH), META), tile.N - 1)
    return META.side_words(tile.weight, column, k, tile.N, tile.K, META)


@gluon.jit
def copy_side_words(ring: gl.tuple, stage: gl.tensor, tile: gl.tuple, step: gl.tensor, META: gl.constexpr) -> None:
    RUNS: gl.constexpr = META.BLOCK_K // META.SPAN
    for run in gl.static_range(RUNS):
        pointers = side_words_at(tile, (step * RUNS + run) * META.SPAN, META)
        for kind in gl.static_range(META.SIDE_WORDS):
            copy(ring.side_words[kind].index(stage * RUNS + run), pointers[kind])
