"""Hopper's kernel. The grid is (programs,), with one for each multiprocessor. Each has three groups of four warps:

- The producer fills the ring.
- Two consumers take a side each. They unpack half a stage while the tensor cores still multiply the half before.

Each stage has two barriers: `full` opens when the copies have arrived, and `empty` when both consumers are done.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ....formats.scales import group_of
from ....language.hopper import exit_warps, pdl_launch_dependents, pdl_wait
from ....language.tile_ops import prefetch_lines
from .epilogue import finish, flatten, pass_on
from .renamed import copy_block
from .ring import ONE_EACH, allocate_ring, copy_groups, group_words
from .schedule import corner_of, count_pieces, piece
from .unpack import read_group, unpack


@gluon.jit(do_not_specialize=["M", "has_bias", "N", "K", "whole", "sharers", "team"])
def hopper_kernel(
    x: gl.tensor, out: gl.tensor, scratch: gl.tensor, qweight: gl.tensor, scales: gl.tensor, zeros: gl.tensor,
    g_idx: gl.tensor, bias: gl.tensor, M: gl.tensor, has_bias: gl.tensor, N: gl.tensor, K: gl.tensor, whole: gl.tensor,
    sharers: gl.tensor, team: gl.tensor, x_map: tma.tensor_descriptor, code_map: tma.tensor_descriptor,
    FORMAT: gl.constexpr, GROUP_SIZE: gl.constexpr, SPAN: gl.constexpr, ZERO_OFFSET: gl.constexpr,
    BLOCK_K: gl.constexpr, BLOCK_M: gl.constexpr, NUM_STAGES: gl.constexpr,
) -> None:
    """It takes the same tensors as `matmul_kernel`, and leaves `g_idx` unread. tensor_maps.py makes the two maps."""
    ring = allocate_ring(x.dtype.element_ty, FORMAT, SPAN, BLOCK_K, BLOCK_M, NUM_STAGES)
    full = gl.allocate_shared_memory(gl.int64, [NUM_STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [NUM_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(NUM_STAGES):
        mbarrier.init(full.index(stage), count=129)  # the producer's threads, and the copy engine
        mbarrier.init(empty.index(stage), count=2)  # the consumers
    pdl_launch_dependents(0)

    sources, results = (x_map, code_map, qweight, scales, zeros), (out, scratch, bias, has_bias)
    job = (gl.cdiv(M, BLOCK_M) * gl.cdiv(N, 128), K // BLOCK_K, whole, sharers, team)
    STORED: gl.constexpr = scales.dtype.element_ty
    gl.warp_specialize(
        [
            (consume, (results, ring, full, empty, job, M, N, 0, FORMAT, SPAN, ZERO_OFFSET, STORED)),
            (consume, (results, ring, full, empty, job, M, N, 1, FORMAT, SPAN, ZERO_OFFSET, STORED)),
            (produce, (sources, ring, full, empty, job, M, N, FORMAT, GROUP_SIZE, SPAN)),
        ],
        worker_num_warps=[4, 4], worker_num_regs=[216, 72],
    )


@gluon.jit
def produce(
    sources: gl.tuple, ring: gl.tuple, full: gl.shared_memory_descriptor, empty: gl.shared_memory_descriptor,
    job: gl.tuple, M: gl.tensor, N: gl.tensor, FORMAT: gl.constexpr, GROUP_SIZE: gl.constexpr, SPAN: gl.constexpr,
) -> None:
    """The copy engine brings x and the codes, with zeros beyond their edges. The threads copy the rest."""
    x_map, code_map, qweight, scales, zeros = sources
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    BLOCK_K: gl.constexpr = ring[0].shape[2]
    prefetch_first_steps(qweight, scales, zeros, job, M, N, FORMAT, GROUP_SIZE, BLOCK_K, BLOCK_M)
    pdl_wait()
    stage, phase = 0, 1  # a barrier counts as having passed the phase before its first, so every stage starts empty
    for index in range(count_pieces(job)):
        tile, first, last = piece(index, job)
        top, left = corner_of(tile, M, BLOCK_M)
        words = group_words(scales, zeros, left, N, FORMAT)
        for step in range(first, last):
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(full.index(stage), BLOCK_K * (BLOCK_M * 2 + 64))
            corner = [step * ring[1].shape[1], left // 128 * ring[1].shape[2]]
            copy_block(code_map, corner, full.index(stage), ring[1].index(stage))
            copy_block(x_map, [top, step * BLOCK_K], full.index(stage), ring[0].index(stage))
            copy_groups(ring, stage, words, step, GROUP_SIZE, SPAN)
            hopper.async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
            stage += 1
            if stage == ring[0].shape[0]:
                stage, phase = 0, phase ^ 1
    exit_warps()


@gluon.jit
def prefetch_first_steps(
    qweight: gl.tensor, scales: gl.tensor, zeros: gl.tensor, job: gl.tuple, M: gl.tensor, N: gl.tensor,
    FORMAT: gl.constexpr, GROUP_SIZE: gl.constexpr, BLOCK_K: gl.constexpr, BLOCK_M: gl.constexpr,
) -> None:
    """Brings the weights of two steps into L2, while the kernel before this one ends."""
    tile, first, last = piece(0, job)
    left, thread = corner_of(tile, M, BLOCK_M)[1], gl.arange(0, 128, ONE_EACH)
    if FORMAT == "awq":  # a thread asks for 64 bytes
        lines = qweight + (thread % BLOCK_K * (N // 8) + left // 8)
    else:
        lines = qweight + (thread % BLOCK_K // 8 * N + gl.minimum(left + thread % 8 * 16, N - 1))
    for step in range(first, gl.minimum(first + 2, last)):
        prefetch_lines(lines + step * (BLOCK_K // 8) * N)
    scale_words, scale_stride, zero_words, zero_stride = group_words(scales, zeros, left, N, FORMAT)
    prefetch_lines(scale_words + group_of(first * BLOCK_K, GROUP_SIZE) * scale_stride)
    prefetch_lines(zero_words + group_of(first * BLOCK_K, GROUP_SIZE) * zero_stride)


@gluon.jit
def consume(
    results: gl.tuple, ring: gl.tuple, full: gl.shared_memory_descriptor, empty: gl.shared_memory_descriptor,
    job: gl.tuple, M: gl.tensor, N: gl.tensor, SIDE: gl.constexpr, FORMAT: gl.constexpr, SPAN: gl.constexpr,
    ZERO_OFFSET: gl.constexpr, STORED: gl.constexpr,
) -> None:
    stage, phase = 0, 0
    pdl_wait()
    for index in range(count_pieces(job)):
        own = piece(index, job)
        sums, stage, phase = multiply_steps(
            ring, full, empty, own[2] - own[1], stage, phase, SIDE, FORMAT, SPAN, ZERO_OFFSET, STORED
        )
        pass_on(sums, results, own, job, SIDE)
        finish(sums, results, own, job, M, N, SIDE, FORMAT)
    exit_warps()


@gluon.jit
def multiply_steps(
    ring: gl.tuple, full: gl.shared_memory_descriptor, empty: gl.shared_memory_descriptor, steps: gl.tensor,
    stage: gl.tensor, phase: gl.tensor, SIDE: gl.constexpr, FORMAT: gl.constexpr, SPAN: gl.constexpr,
    ZERO_OFFSET: gl.constexpr, STORED: gl.constexpr,
) -> "tuple[gl.tensor, gl.tensor, gl.tensor]":
    """The flat sums over the ring's next `steps` stages, and the stage and phase after them."""
    NUM_STAGES: gl.constexpr = ring[0].shape[0]
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    BLOCK_K: gl.constexpr = ring[0].shape[2]
    CHUNK: gl.constexpr = min(BLOCK_K // 2, SPAN)  # inputs that are unpacked at a time
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 16])
    total = hopper.warpgroup_mma_init(gl.zeros((64, BLOCK_M), gl.float32, MMA))
    gl.assume(steps > 0)  # or ptxas may make each product wait for the one before
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        for start in gl.static_range(0, BLOCK_K, CHUNK):
            if start % SPAN == 0:
                group = read_group(ring, stage * (BLOCK_K // SPAN) + start // SPAN, SIDE, FORMAT, ZERO_OFFSET, STORED)
            weights = unpack(ring, stage, group, start, CHUNK, SIDE, FORMAT, MMA)
            inputs = ring[0].index(stage).slice(start, CHUNK, dim=1).permute((1, 0))
            total = hopper.warpgroup_mma(weights, inputs, total, is_async=True)
            # This product runs on. The one before it must end, since the next chunk takes over its registers.
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (total,)))
            if start == 0:
                mbarrier.arrive(empty.index(gl.where(stage == 0, NUM_STAGES, stage) - 1), pred=step > 0)
        stage += 1
        if stage == NUM_STAGES:
            stage, phase = 0, phase ^ 1
    sums = hopper.warpgroup_mma_wait(0, (total,))
    mbarrier.arrive(empty.index(gl.where(stage == 0, NUM_STAGES, stage) - 1))
    return flatten(sums), stage, phase
