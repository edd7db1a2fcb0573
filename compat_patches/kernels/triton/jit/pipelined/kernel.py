"""Sets up the ring, and starts the producer and the consumers. The grid is (programs,)."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..hopper import pdl_launch_dependents
from .consumer import consume
from .producer import produce


@gluon.jit(do_not_specialize=["M", "has_bias", "N", "K", "whole", "sharers"])
def pipelined_kernel(
    x: gl.tensor, out: gl.tensor, scratch: gl.tensor, qweight: gl.tensor, scales: gl.tensor, zeros: gl.tensor,
    g_idx: gl.tensor, bias: gl.tensor, M: gl.tensor, has_bias: gl.tensor, N: gl.tensor, K: gl.tensor, whole: gl.tensor,
    sharers: gl.tensor, FORMAT: gl.constexpr, GROUP_SIZE: gl.constexpr, SPAN: gl.constexpr, ZERO_OFFSET: gl.constexpr,
    BLOCK_K: gl.constexpr, BLOCK_M: gl.constexpr, NUM_STAGES: gl.constexpr,
) -> None:
    """It takes the same tensors as `matmul_kernel`, and leaves `g_idx` unread."""
    X: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    x_ring = gl.allocate_shared_memory(x.dtype.element_ty, [NUM_STAGES, BLOCK_M, BLOCK_K], X)
    if FORMAT == "awq":  # swizzled, so that the eight rows of a transposing read lie in different banks
        HALVES: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [1, 0])
        code_ring = gl.allocate_shared_memory(gl.int16, [NUM_STAGES, BLOCK_K, 32], HALVES)
    else:
        WORDS: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        code_ring = gl.allocate_shared_memory(gl.int32, [NUM_STAGES, BLOCK_K // 8, 128], WORDS)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    scale_ring = gl.allocate_shared_memory(gl.int32, [NUM_STAGES * BLOCK_K // SPAN, 128], PLAIN)
    zero_ring = gl.allocate_shared_memory(gl.int32, [NUM_STAGES * BLOCK_K // SPAN, 128], PLAIN)
    full = gl.allocate_shared_memory(gl.int64, [NUM_STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [NUM_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(NUM_STAGES):
        mbarrier.init(full.index(stage), count=128)  # the producer's threads
        mbarrier.init(empty.index(stage), count=2)  # the consumers
    pdl_launch_dependents(0)

    ring, results = (x_ring, code_ring, scale_ring, zero_ring, full, empty), (out, scratch, bias)
    job, sizes = (gl.cdiv(M, BLOCK_M) * gl.cdiv(N, 128), whole, sharers), (M, N, K // BLOCK_K)
    STORED: gl.constexpr = scales.dtype.element_ty
    gl.warp_specialize(
        [
            (consume, (results, ring, job, sizes, has_bias, 0, FORMAT, SPAN, ZERO_OFFSET, STORED)),
            (consume, (results, ring, job, sizes, has_bias, 1, FORMAT, SPAN, ZERO_OFFSET, STORED)),
            (produce, ((x, qweight, scales, zeros), ring, job, sizes, FORMAT, GROUP_SIZE, SPAN)),
        ],
        worker_num_warps=[4, 4], worker_num_regs=[216, 72],
    )
