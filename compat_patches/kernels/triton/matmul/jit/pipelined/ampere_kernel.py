"""The kernel for Ampere and Ada. The grid is (programs,), with up to two for each multiprocessor.

A program's four warps do everything. They multiply both sides of a tile, so that one read of x serves two products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from .epilogue import finish, flatten, pass_on
from .renamed import copy
from .ring import allocate_ring, copy_groups, group_words
from .schedule import corner_of, count_pieces, piece
from .unpack import read_group, unpack

CHUNK = gl.constexpr(32)  # inputs that are unpacked at a time


@gluon.jit(do_not_specialize=["M", "has_bias", "N", "K", "whole", "sharers", "team"])
def ampere_kernel(
    x: gl.tensor, out: gl.tensor, scratch: gl.tensor, qweight: gl.tensor, scales: gl.tensor, zeros: gl.tensor,
    g_idx: gl.tensor, bias: gl.tensor, M: gl.tensor, has_bias: gl.tensor, N: gl.tensor, K: gl.tensor, whole: gl.tensor,
    sharers: gl.tensor, team: gl.tensor, FORMAT: gl.constexpr, GROUP_SIZE: gl.constexpr, SPAN: gl.constexpr,
    ZERO_OFFSET: gl.constexpr, BLOCK_K: gl.constexpr, BLOCK_M: gl.constexpr, NUM_STAGES: gl.constexpr,
) -> None:
    """It takes the same tensors as `matmul_kernel`, and leaves `g_idx` unread."""
    STORED: gl.constexpr = scales.dtype.element_ty
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    ring = allocate_ring(x.dtype.element_ty, FORMAT, SPAN, BLOCK_K, BLOCK_M, NUM_STAGES)
    results = (out, scratch, bias, has_bias)
    job = (gl.cdiv(M, BLOCK_M) * gl.cdiv(N, 128), K // BLOCK_K, whole, sharers, team)
    for index in range(count_pieces(job)):
        tile, first, last = piece(index, job)
        top, left = corner_of(tile, M, BLOCK_M)
        inputs = block_of(x, top, 0, M, K // BLOCK_K * BLOCK_K, BLOCK_M, BLOCK_K)
        if FORMAT == "awq":
            codes = block_of(qweight.to(gl.pointer_type(gl.int16)), 0, left // 128 * 32, K, N // 32 * 8, BLOCK_K, 32)
        else:
            codes = block_of(qweight, 0, left, K // 8, N // 32 * 32, BLOCK_K // 8, 128)
        sources = (inputs, codes, group_words(scales, zeros, left, N, FORMAT))
        for ahead in range(NUM_STAGES - 1):
            fill(ring, ahead, sources, first + ahead, last, GROUP_SIZE, SPAN)

        sums0, sums1 = gl.zeros((64, BLOCK_M), gl.float32, MMA), gl.zeros((64, BLOCK_M), gl.float32, MMA)
        stage, spent = 0, NUM_STAGES - 1
        for step in range(first, last):
            async_copy.wait_group(NUM_STAGES - 2)
            fill(ring, spent, sources, step + NUM_STAGES - 1, last, GROUP_SIZE, SPAN)
            for start in gl.static_range(0, BLOCK_K, CHUNK):
                if start % SPAN == 0:
                    run = stage * (BLOCK_K // SPAN) + start // SPAN
                    group0 = read_group(ring, run, 0, FORMAT, ZERO_OFFSET, STORED)
                    group1 = read_group(ring, run, 1, FORMAT, ZERO_OFFSET, STORED)
                weights0 = unpack(ring, stage, group0, start, CHUNK, 0, FORMAT, MMA)
                weights1 = unpack(ring, stage, group1, start, CHUNK, 1, FORMAT, MMA)
                chunk = ring[0].index(stage).slice(start, CHUNK, dim=1).permute((1, 0))
                operand = chunk.load(gl.DotOperandLayout(1, MMA, 2))
                sums0, sums1 = mma_v2(weights0, operand, sums0), mma_v2(weights1, operand, sums1)
            stage, spent = gl.where(stage == NUM_STAGES - 1, 0, stage + 1), stage

        sides = (flatten(sums0), flatten(sums1))
        for side in gl.static_range(2):
            pass_on(sides[side], results, (tile, first, last), job, side)
        for side in gl.static_range(2):
            finish(sides[side], results, (tile, first, last), job, M, N, side, FORMAT)


@gluon.jit
def block_of(
    matrix: gl.tensor, top: gl.tensor, left: gl.tensor, height: gl.tensor, width: gl.tensor, ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
) -> gl.tuple:
    """Pointers to a block of a matrix, 16 bytes for a thread at a time; their mask; and the distance to the next down.

    A masked copy writes zeros. Reading the last row again in their place would queue every program at one line of L2.
    """
    VECTOR: gl.constexpr = 128 // matrix.dtype.element_ty.primitive_bitwidth
    ACROSS: gl.constexpr = min(8, COLUMNS // VECTOR)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    row = top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = left + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    return matrix + (row * width + column), (row < height) & (column < width), ROWS * width


@gluon.jit
def fill(
    ring: gl.tuple, stage: gl.tensor, sources: gl.tuple, step: gl.tensor, last: gl.tensor, GROUP_SIZE: gl.constexpr,
    SPAN: gl.constexpr,
) -> None:
    """Begins a step's copies, as one group. After the last step the group is empty, so that the waits count alike."""
    inputs, codes, words = sources
    if step < last:
        copy(ring[1].index(stage), codes[0] + step * codes[2], codes[1])
        copy_groups(ring, stage, words, step, GROUP_SIZE, SPAN)
        copy(ring[0].index(stage), inputs[0] + step * ring[0].shape[2], inputs[1])
    async_copy.commit_group()
