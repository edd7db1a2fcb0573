"""The stages in shared memory. Each holds one step's x and codes, and a scale and a zero for each place and group."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....formats.scales import group_of
from .columns import column_of
from .renamed import copy

ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # 128 things over 128 threads
# These two are swizzled, so that the eight rows of one read lie in different banks.
X_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16))
HALVES_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(64, 16))
WORDS_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(0, 32))


@gluon.jit
def allocate_ring(
    DTYPE: gl.constexpr, FORMAT: gl.constexpr, SPAN: gl.constexpr, BLOCK_K: gl.constexpr, BLOCK_M: gl.constexpr,
    NUM_STAGES: gl.constexpr,
) -> gl.tuple:
    """(x, codes, scales, zeros). AWQ's codes are [inputs, halves of words], and the others [eights, columns]."""
    x = gl.allocate_shared_memory(DTYPE, [NUM_STAGES, BLOCK_M, BLOCK_K], X_LAYOUT)
    if FORMAT == "awq":
        codes = gl.allocate_shared_memory(gl.int16, [NUM_STAGES, BLOCK_K, 32], HALVES_LAYOUT)
    else:
        codes = gl.allocate_shared_memory(gl.int32, [NUM_STAGES, BLOCK_K // 8, 128], WORDS_LAYOUT)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    scales = gl.allocate_shared_memory(gl.int32, [NUM_STAGES * BLOCK_K // SPAN, 128], PLAIN)
    zeros = gl.allocate_shared_memory(gl.int32, [NUM_STAGES * BLOCK_K // SPAN, 128], PLAIN)
    return x, codes, scales, zeros


@gluon.jit
def group_words(scales: gl.tensor, zeros: gl.tensor, left: gl.tensor, N: gl.tensor, FORMAT: gl.constexpr) -> gl.tuple:
    """For each place, the word that holds its first scale, and the distance to the next group's. Then its zero's."""
    ZEROS_PER_WORD: gl.constexpr = 2 if FORMAT == "float-zeros" else 8
    column = gl.minimum(left + column_of(gl.arange(0, 128, ONE_EACH), FORMAT), N - 1)
    scales, zeros = scales.to(gl.pointer_type(gl.int32)), zeros.to(gl.pointer_type(gl.int32))
    return scales + column // 2, N // 2, zeros + column // ZEROS_PER_WORD, N // ZEROS_PER_WORD


@gluon.jit
def copy_groups(
    ring: gl.tuple, stage: gl.tensor, words: gl.tuple, step: gl.tensor, GROUP_SIZE: gl.constexpr, SPAN: gl.constexpr
) -> None:
    """Begins to copy a step's scales and zeros. `words` is from `group_words`."""
    scale_words, scale_stride, zero_words, zero_stride = words
    RUNS: gl.constexpr = ring[0].shape[2] // SPAN
    for run in gl.static_range(RUNS):
        group = group_of((step * RUNS + run) * SPAN, GROUP_SIZE)
        copy(ring[2].index(stage * RUNS + run), scale_words + group * scale_stride)
        copy(ring[3].index(stage * RUNS + run), zero_words + group * zero_stride)
