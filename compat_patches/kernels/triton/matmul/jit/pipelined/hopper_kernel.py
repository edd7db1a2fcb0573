"""Hopper's kernel. The grid is (programs,), with one for each multiprocessor. Each has three groups of four warps:

- The producer fills the ring.
- Two consumers take a side each. They unpack half a stage while the tensor cores still multiply the half before.

Each stage has two barriers: `full` opens when the copies have arrived, and `empty` when both consumers are done.

The copy engine brings x and the codes where it can, with zeros beyond their edges. It has no map of a weight in a
TABLE, and it cannot gather the rows of a block with MOE. The producer's threads copy those, and the side words.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ....language.hopper import exit_warps, pdl_launch_dependents, pdl_wait
from ....language.tile_ops import prefetch_lines
from .epilogue import finish, flatten, pass_on
from .renamed import copy_by_engine
from .ring import (
    ONE_EACH,
    allocate_ring,
    code_block,
    code_corner,
    code_matrix,
    copy_block,
    copy_side_words,
    side_words_at,
    x_block,
)
from .schedule import count_pieces, piece_at
from .tiles import NUMBERS, Problem, job_for, locate
from .unpack import read_group, unpack


@gluon.jit(do_not_specialize=NUMBERS)
def hopper_kernel(
    x: gl.tensor, out: gl.tensor, scratch: gl.tensor, w0: gl.tensor, w1: gl.tensor, w2: gl.tensor, w3: gl.tensor,
    w4: gl.tensor, w5: gl.tensor, bias: gl.tensor, routing: gl.tensor, blocks: gl.tensor, M: gl.tensor,
    has_bias: gl.tensor, N0: gl.tensor, N1: gl.tensor, N2: gl.tensor, K: gl.tensor, experts: gl.tensor,
    slots_per_row: gl.tensor, data_parallel_tiles: gl.tensor, stream_k_programs: gl.tensor, reduce_group: gl.tensor,
    x_map: tma.tensor_descriptor, code_map: tma.tensor_descriptor, META: gl.constexpr,
) -> None:
    """tensor_maps.py makes the two maps. One that is not used is None."""
    weight, widths = (w0, w1, w2, w3, w4, w5)[: META.OPERANDS], (N0, N1, N2)
    problem = Problem(x, out, scratch, weight, bias, routing, blocks, M, has_bias, widths, K, experts, slots_per_row)
    ring = allocate_ring(META)
    full = gl.allocate_shared_memory(gl.int64, [META.NUM_STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [META.NUM_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(META.NUM_STAGES):
        mbarrier.init(full.index(stage), count=128 if META.MOE else 129)  # the producer's threads, and the copy engine
        mbarrier.init(empty.index(stage), count=2)  # the consumers
    if META.MOE:
        pdl_wait()  # for the routing
    pdl_launch_dependents(0)

    job = job_for(problem, data_parallel_tiles, stream_k_programs, reduce_group, META)
    gl.warp_specialize(
        [
            (consume, (problem, ring, full, empty, job, 0, META)),
            (consume, (problem, ring, full, empty, job, 1, META)),
            (produce, (problem, x_map, code_map, ring, full, empty, job, META)),
        ],
        worker_num_warps=[4, 4], worker_num_regs=[216, 72],
    )


@gluon.jit
def produce(
    problem: gl.tuple, x_map: tma.tensor_descriptor, code_map: tma.tensor_descriptor, ring: gl.tuple,
    full: gl.shared_memory_descriptor, empty: gl.shared_memory_descriptor, job: gl.tuple, META: gl.constexpr,
) -> None:
    if not META.MOE:
        prefetch_first_steps(problem, job, META)
    pdl_wait()
    stage, phase = 0, 1  # a barrier counts as having passed the phase before its first, so every stage starts empty
    for index in range(count_pieces(job)):
        piece = piece_at(index, job)
        tile = locate(piece.tile, problem, META)
        if META.TABLE:
            codes = code_block(tile, problem, META)
        if META.MOE:
            inputs = x_block(tile, problem, META)
        for step in range(piece.first, piece.last):
            mbarrier.wait(empty.index(stage), phase)
            if not META.MOE:
                CODE_BYTES: gl.constexpr = 0 if META.TABLE else META.CODE_ROWS * META.CODE_COLUMNS * META.CODE_BITS // 8
                mbarrier.expect(full.index(stage), META.BLOCK_K * META.BLOCK_M * 2 + CODE_BYTES)
            if META.TABLE:
                copy_block(ring.codes.index(stage), codes, step)
            else:
                row, column = code_corner(tile, step, META)
                copy_by_engine(code_map, [row, column], full.index(stage), ring.codes.index(stage))
            if META.MOE:
                copy_block(ring.x.index(stage), inputs, step)
            else:
                copy_by_engine(x_map, [tile.top, step * META.BLOCK_K], full.index(stage), ring.x.index(stage))
            copy_side_words(ring, stage, tile, step, META)
            hopper.async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
            stage += 1
            if stage == META.NUM_STAGES:
                stage, phase = 0, phase ^ 1
    exit_warps()


@gluon.jit
def prefetch_first_steps(problem: gl.tuple, job: gl.tuple, META: gl.constexpr) -> None:
    """Brings the weights of two steps into L2, while the kernel before this one ends. A thread asks for 64 bytes."""
    EACH: gl.constexpr = 512 // META.CODE_BITS
    ACROSS: gl.constexpr = max(META.CODE_COLUMNS // EACH, 1)
    piece, thread = piece_at(0, job), gl.arange(0, 128, ONE_EACH)
    tile = locate(piece.tile, problem, META)
    codes, height, width, stride = code_matrix(tile, problem.K, META)
    top, left = code_corner(tile, 0, META)
    row, column = top + thread // ACROSS % META.CODE_ROWS, left + thread % ACROSS * EACH
    lines = codes + (gl.minimum(row, height - 1) * width + gl.minimum(column, width - 1))
    for step in range(piece.first, gl.minimum(piece.first + 2, piece.last)):
        prefetch_lines(lines + step * stride)
    side_words = side_words_at(tile, piece.first * META.BLOCK_K, META)
    for kind in gl.static_range(META.SIDE_WORDS):
        prefetch_lines(side_words[kind])


@gluon.jit
def consume(
    problem: gl.tuple, ring: gl.tuple, full: gl.shared_memory_descriptor, empty: gl.shared_memory_descriptor,
    job: gl.tuple, SIDE: gl.constexpr, META: gl.constexpr,
) -> None:
    stage, phase = 0, 0
    pdl_wait()
    for index in range(count_pieces(job)):
        piece = piece_at(index, job)
        tile = locate(piece.tile, problem, META)
        sums, stage, phase = multiply_steps(ring, full, empty, tile, piece, stage, phase, SIDE, META)
        pass_on(sums, problem, piece, job, SIDE)
        finish(sums, problem, tile, piece, job, SIDE, META)
    exit_warps()


@gluon.jit
def multiply_steps(
    ring: gl.tuple, full: gl.shared_memory_descriptor, empty: gl.shared_memory_descriptor, tile: gl.tuple,
    piece: gl.tuple, stage: gl.tensor, phase: gl.tensor, SIDE: gl.constexpr, META: gl.constexpr,
) -> "tuple[gl.tensor, gl.tensor, gl.tensor]":
    """The piece's flat sums, and the stage and phase after it."""
    STAGES: gl.constexpr = META.NUM_STAGES
    CHUNK: gl.constexpr = min(META.BLOCK_K // 2, META.SPAN)  # inputs that are unpacked at a time
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, META.BLOCK_M, 16])
    steps = piece.last - piece.first
    total = hopper.warpgroup_mma_init(gl.zeros((64, META.BLOCK_M), gl.float32, MMA))
    gl.assume(steps > 0)  # or ptxas may make each product wait for the one before
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        if META.MOE:  # the tensor cores read x by another path than the one by which the threads wrote it
            hopper.fence_async_shared()
        for start in gl.static_range(0, META.BLOCK_K, CHUNK):
            if start % META.SPAN == 0:
                group = read_group(ring, stage, tile, piece.first + step, start, SIDE, META)
            weights = unpack(ring, stage, group, start, CHUNK, SIDE, MMA, META)
            inputs = ring.x.index(stage).slice(start, CHUNK, dim=1).permute((1, 0))
            total = hopper.warpgroup_mma(weights, inputs, total, is_async=True)
            # This product runs on. The one before it must end, since the next chunk takes over its registers.
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (total,)))
            if start == 0:
                mbarrier.arrive(empty.index(gl.where(stage == 0, STAGES, stage) - 1), pred=step > 0)
        stage += 1
        if stage == STAGES:
            stage, phase = 0, phase ^ 1
    sums = hopper.warpgroup_mma_wait(0, (total,))
    mbarrier.arrive(empty.index(gl.where(stage == 0, STAGES, stage) - 1))
    return flatten(sums), stage, phase
