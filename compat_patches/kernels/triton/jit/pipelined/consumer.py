"""The warps that multiply and store. As in matmul.py, the product is transposed, so the weight stays in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..hopper import exit_warps, pdl_wait
from .columns import column_of
from .schedule import add_earlier_pieces, count_pieces, pass_on, piece
from .unpack import read_group, unpack


@gluon.jit
def consume(
    tensors: gl.tuple, ring: gl.tuple, job: gl.tuple, sizes: gl.tuple, has_bias: gl.tensor, CONSUMER: gl.constexpr,
    FORMAT: gl.constexpr, SPAN: gl.constexpr, ZERO_OFFSET: gl.constexpr, STORED: gl.constexpr,
) -> None:
    out, scratch, bias = tensors
    M, N, steps = sizes
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    out, scratch = gl.multiple_of(out, 16), gl.multiple_of(scratch, 16)
    stage, phase = 0, 0
    pdl_wait()
    for index in range(count_pieces(job, steps)):
        tile, first, last = piece(index, job, steps)
        sums, stage, phase = multiply_steps(
            ring, last - first, stage, phase, CONSUMER, FORMAT, SPAN, ZERO_OFFSET, STORED
        )
        if last < steps:
            pass_on(sums, scratch, CONSUMER)
        else:
            if first > 0:
                sums = add_earlier_pieces(sums, scratch, tile, job, steps, CONSUMER)
            top, left = tile % gl.cdiv(M, BLOCK_M) * BLOCK_M, tile // gl.cdiv(M, BLOCK_M) * 128
            store_tile(sums, out, bias, top, left, M, N // 32 * 32, has_bias, CONSUMER, FORMAT)
    exit_warps()


@gluon.jit
def multiply_steps(
    ring: gl.tuple, steps: gl.tensor, stage: gl.tensor, phase: gl.tensor, CONSUMER: gl.constexpr, FORMAT: gl.constexpr,
    SPAN: gl.constexpr, ZERO_OFFSET: gl.constexpr, STORED: gl.constexpr,
) -> "tuple[gl.tensor, gl.tensor, gl.tensor]":
    """The sums over the ring's next `steps` stages, and the stage and phase after them.

    The sums come flat, in the order of the threads' registers, so that partial sums are written in whole lines.
    """
    x_ring, code_ring, scale_ring, zero_ring, full, empty = ring
    NUM_STAGES: gl.constexpr = x_ring.shape[0]
    BLOCK_M: gl.constexpr = x_ring.shape[1]
    BLOCK_K: gl.constexpr = x_ring.shape[2]
    CHUNK: gl.constexpr = min(BLOCK_K // 2, SPAN)  # inputs that are unpacked at a time
    CODE_ROWS: gl.constexpr = code_ring.shape[1] * CHUNK // BLOCK_K
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 16])
    total = hopper.warpgroup_mma_init(gl.zeros((64, BLOCK_M), gl.float32, MMA))
    gl.assume(steps > 0)  # or ptxas may make each product wait for the one before
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        for chunk in gl.static_range(BLOCK_K // CHUNK):
            if chunk * CHUNK % SPAN == 0:
                run = stage * (BLOCK_K // SPAN) + chunk * CHUNK // SPAN
                scale, zero = read_group(
                    scale_ring.index(run), zero_ring.index(run), CONSUMER, FORMAT, ZERO_OFFSET, STORED, x_ring.dtype
                )
            codes = code_ring.index(stage).slice(chunk * CODE_ROWS, CODE_ROWS)
            weights = unpack(codes, scale, zero, CONSUMER, FORMAT, MMA, x_ring.dtype)
            inputs = x_ring.index(stage).slice(chunk * CHUNK, CHUNK, dim=1).permute((1, 0))
            total = hopper.warpgroup_mma(weights, inputs, total, is_async=True)
            # This product runs on. The one before it must end, since the next chunk takes over its registers.
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (total,)))
            if chunk == 0:
                mbarrier.arrive(empty.index(gl.where(stage == 0, NUM_STAGES, stage) - 1), pred=step > 0)
        stage += 1
        if stage == NUM_STAGES:
            stage, phase = 0, phase ^ 1
    sums = hopper.warpgroup_mma_wait(0, (total,))
    mbarrier.arrive(empty.index(gl.where(stage == 0, NUM_STAGES, stage) - 1))
    sums = sums.reshape(4, 2, 8, BLOCK_M // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(64 * BLOCK_M)
    return gl.convert_layout(sums, gl.BlockedLayout([4], [32], [4], [0]), assert_trivial=True), stage, phase


@gluon.jit
def store_tile(
    sums: gl.tensor, out: gl.tensor, bias: gl.tensor, top: gl.tensor, left: gl.tensor, M: gl.tensor, N: gl.tensor,
    has_bias: gl.tensor, CONSUMER: gl.constexpr, FORMAT: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = sums.shape[0] // 64
    sums = sums.reshape(BLOCK_M // 8, 4, 8, 4, 2, 2).permute(0, 3, 5, 1, 2, 4).reshape(BLOCK_M, 64)  # [rows, places]
    if has_bias != 0:
        own = left + column_of(CONSUMER * 64 + gl.arange(0, 64, gl.SliceLayout(0, sums.type.layout)), FORMAT)
        sums += gl.load(bias + own, own < N, 0.0).to(gl.float32)[None, :]
    values = sums.to(out.dtype.element_ty)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    row = top + gl.arange(0, BLOCK_M, gl.SliceLayout(1, LAYOUT))[:, None]
    index = gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))[None, :]
    if FORMAT == "awq":  # this consumer's four columns of each word go back into their order
        values = values.reshape(BLOCK_M, 16, 2, 2).permute(0, 1, 3, 2).reshape(BLOCK_M, 64)
        column = left + index // 4 * 8 + CONSUMER * 4 + index % 4
    else:
        column = left + CONSUMER * 64 + index
    gl.store(out + (row * N + column), gl.convert_layout(values, LAYOUT), (row < M) & (column < N))
