"""The kernel for Ampere and Ada. The grid is (programs,), with up to two for each multiprocessor.

A program's four warps do everything. They multiply both sides of a tile, so that one read of x serves two products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from .epilogue import finish, flatten, pass_on
from .ring import allocate_ring, code_block, copy_block, copy_side_words, x_block
from .schedule import count_pieces, piece_at
from .tiles import NUMBERS, Problem, job_for, locate
from .unpack import read_group, unpack


@gluon.jit(do_not_specialize=NUMBERS)
def ampere_kernel(
    x: gl.tensor, out: gl.tensor, scratch: gl.tensor, w0: gl.tensor, w1: gl.tensor, w2: gl.tensor, w3: gl.tensor,
    w4: gl.tensor, w5: gl.tensor, bias: gl.tensor, routing: gl.tensor, blocks: gl.tensor, M: gl.tensor,
    has_bias: gl.tensor, N0: gl.tensor, N1: gl.tensor, N2: gl.tensor, K: gl.tensor, experts: gl.tensor,
    slots_per_row: gl.tensor, data_parallel_tiles: gl.tensor, stream_k_programs: gl.tensor, reduce_group: gl.tensor,
    META: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = META.NUM_STAGES
    CHUNK: gl.constexpr = min(32, META.SPAN)  # inputs that are unpacked at a time
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    weight, widths = (w0, w1, w2, w3, w4, w5)[: META.OPERANDS], (N0, N1, N2)
    problem = Problem(x, out, scratch, weight, bias, routing, blocks, M, has_bias, widths, K, experts, slots_per_row)
    ring, job = allocate_ring(META), job_for(problem, data_parallel_tiles, stream_k_programs, reduce_group, META)
    for index in range(count_pieces(job)):
        piece = piece_at(index, job)
        tile = locate(piece.tile, problem, META)
        sources = x_block(tile, problem, META), code_block(tile, problem, META), tile
        for ahead in range(STAGES - 1):
            fill(ring, ahead, sources, piece.first + ahead, piece.last, META)

        sums0, sums1 = gl.zeros((64, META.BLOCK_M), gl.float32, MMA), gl.zeros((64, META.BLOCK_M), gl.float32, MMA)
        stage, spent = 0, STAGES - 1
        for step in range(piece.first, piece.last):
            async_copy.wait_group(STAGES - 2)
            fill(ring, spent, sources, step + STAGES - 1, piece.last, META)
            for start in gl.static_range(0, META.BLOCK_K, CHUNK):
                if start % META.SPAN == 0:
                    group0 = read_group(ring, stage, tile, step, start, 0, META)
                    group1 = read_group(ring, stage, tile, step, start, 1, META)
                weights0 = unpack(ring, stage, group0, start, CHUNK, 0, MMA, META)
                weights1 = unpack(ring, stage, group1, start, CHUNK, 1, MMA, META)
                chunk = ring.x.index(stage).slice(start, CHUNK, dim=1).permute((1, 0))
                operand = chunk.load(gl.DotOperandLayout(1, MMA, 2))
                sums0, sums1 = mma_v2(weights0, operand, sums0), mma_v2(weights1, operand, sums1)
            stage, spent = gl.where(stage == STAGES - 1, 0, stage + 1), stage

        sides = (flatten(sums0), flatten(sums1))
        for side in gl.static_range(2):
            pass_on(sides[side], problem, piece, job, side)
        for side in gl.static_range(2):
            finish(sides[side], problem, tile, piece, job, side, META)


@gluon.jit
def fill(
    ring: gl.tuple, stage: gl.tensor, sources: gl.tuple, step: gl.tensor, last: gl.tensor, META: gl.constexpr
) -> None:
    """Begins a step's copies, as one group. After the last step the group is empty, so that the waits count alike."""
    inputs, codes, tile = sources
    if step < last:
        copy_block(ring.codes.index(stage), codes, step)
        copy_side_words(ring, stage, tile, step, META)
        copy_block(ring.x.index(stage), inputs, step)
    async_copy.commit_group()
