"""The warps that fill the ring."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ..hopper import exit_warps, pdl_wait
from ..tile_ops import prefetch_lines
from ..unpack.scales import group_of
from .columns import column_of
from .schedule import count_pieces, piece

copy = async_copy.async_copy_global_to_shared


@gluon.jit
def indices(ROWS: gl.constexpr, WIDTH: gl.constexpr, VECTOR: gl.constexpr) -> "tuple[gl.tensor, gl.tensor]":
    """The rows and columns of a block that the threads copy VECTOR elements at a time, eight threads to a line."""
    ACROSS: gl.constexpr = 8 if WIDTH >= 8 * VECTOR else WIDTH // VECTOR
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    row, column = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    return row[:, None], column[None, :]


@gluon.jit
def codes_of(
    qweight: gl.tensor, column_tile: gl.tensor, N: gl.tensor, FORMAT: gl.constexpr, BLOCK_K: gl.constexpr
) -> "tuple[gl.tensor, gl.tensor, gl.tensor]":
    """The pointers to a tile's first step of codes, their mask, and the distance to the next step."""
    if FORMAT == "awq":
        row, column = indices(BLOCK_K, 32, 8)
        source, column, width = qweight.to(gl.pointer_type(gl.int16)), column_tile * 32 + column, N // 32 * 8
    else:
        row, column = indices(BLOCK_K // 8, 128, 4)
        source, column, width = qweight, column_tile * 128 + column, N // 32 * 32
    return source + (row * width + column), column < width, row.shape[0] * width


@gluon.jit
def produce(
    tensors: gl.tuple, ring: gl.tuple, job: gl.tuple, sizes: gl.tuple, FORMAT: gl.constexpr, GROUP_SIZE: gl.constexpr,
    SPAN: gl.constexpr,
) -> None:
    x, qweight, scales, zeros = tensors
    x_ring, code_ring, scale_ring, zero_ring, full, empty = ring
    M, N, steps = sizes
    BLOCK_M: gl.constexpr = x_ring.shape[1]
    BLOCK_K: gl.constexpr = x_ring.shape[2]
    RUNS: gl.constexpr = BLOCK_K // SPAN
    ZEROS_PER_WORD: gl.constexpr = 2 if FORMAT == "float-zeros" else 8
    x, qweight = gl.multiple_of(x, 16), gl.multiple_of(qweight, 16)
    stage, phase = 0, 1  # a barrier counts as having passed the phase before its first, so every stage starts empty
    pdl_wait()
    for index in range(count_pieces(job, steps)):
        tile, first, last = piece(index, job, steps)
        block, column_tile = tile % gl.cdiv(M, BLOCK_M), tile // gl.cdiv(M, BLOCK_M)
        row, k = indices(BLOCK_M, BLOCK_K, 8)
        # Beyond the last row or column, reading it again is cheaper than a mask.
        inputs = x + gl.minimum(block * BLOCK_M + row, M - 1) * steps * BLOCK_K + k
        codes, live, stride = codes_of(qweight, column_tile, N, FORMAT, BLOCK_K)
        place = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        lines = qweight.to(gl.pointer_type(gl.int16)) + (place * (N // 4) + column_tile * 32)
        column = gl.minimum(column_tile * 128 + column_of(place, FORMAT), N - 1)
        # Each place gets the whole word that holds its scale, and the one that holds its zero.
        scale_words = scales.to(gl.pointer_type(gl.int32)) + column // 2
        zero_words = zeros.to(gl.pointer_type(gl.int32)) + column // ZEROS_PER_WORD
        for step in range(first, last):
            if FORMAT == "awq":  # its 64 bytes from each of many rows take longer to arrive than a short ring allows
                prefetch_lines(lines + gl.minimum(step + x_ring.shape[0], last - 1) * stride)
            mbarrier.wait(empty.index(stage), phase)
            copy(code_ring.index(stage), codes + step * stride, live)
            for run in gl.static_range(RUNS):
                group = group_of(step * BLOCK_K + run * SPAN, GROUP_SIZE)
                copy(scale_ring.index(stage * RUNS + run), scale_words + group * (N // 2))
                copy(zero_ring.index(stage * RUNS + run), zero_words + group * (N // ZEROS_PER_WORD))
            copy(x_ring.index(stage), inputs + step * BLOCK_K)
            async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
            stage += 1
            if stage == x_ring.shape[0]:
                stage, phase = 0, phase ^ 1
    exit_warps()
