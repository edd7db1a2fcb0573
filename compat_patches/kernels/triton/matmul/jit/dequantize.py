"""The kernel that expands a packed weight to a dense one. The grid is (tiles of columns, steps of K).

    out[k, n] = (code[k, n] - zero[group, n]) * scale[group, n]
"""

import triton
import triton.language as tl

from ...formats import columns_of, unpack
from ...language.half2 import low_half, pair_up, to_floats
from ...language.hopper import pdl_wait
from ...language.tile_ops import below, repeat_columns


@triton.jit(do_not_specialize=["N", "K", "groups", "period"])
def dequantize_kernel(
    out: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, g_idx: tl.tensor, N: tl.tensor,
    K: tl.tensor, groups: tl.tensor, period: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, SPAN: tl.constexpr, ZERO_OFFSET: tl.constexpr, ACT_ORDER: tl.constexpr,
    N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    """Writes [K, N], or [N, K] for HQQ: either way in the order of the packed words."""
    if USE_PDL:
        pdl_wait()
    N, K = N // N_ALIGN * N_ALIGN, K // K_ALIGN * K_ALIGN
    tile, start = tl.program_id(0), tl.program_id(1) * BLOCK_K
    centred, scale = unpack(
        qweight, scales, zeros, g_idx, tile, start, N, K, groups, period, FORMAT, BITS, GROUP_SIZE, SPAN, ZERO_OFFSET,
        ACT_ORDER, N_ALIGN, K_ALIGN, BLOCK_N, BLOCK_K, tl.float16, 0, 1, False,
    )
    column, live = columns_of(tile, N, period, FORMAT, BITS, SPAN, N_ALIGN, BLOCK_N)
    column, live = column[:, None], live[:, None]
    if FORMAT == "hqq":
        k = start + tl.arange(0, BLOCK_K)[None, :]
        weights = to_floats(centred, tl.float16).to(tl.float32) * scale.to(tl.float32)
        tl.store(out + column.to(tl.int64) * K + k, weights, mask=live & below(k, K, K_ALIGN >= BLOCK_K))
    else:
        even_scale, odd_scale = pair_up(scale.to(tl.float32), BLOCK_K // 2)
        for odd in tl.static_range(2):
            k = start + odd + 2 * tl.arange(0, BLOCK_K // 2)[None, :]
            factor = repeat_columns(odd_scale if odd == 1 else even_scale, BLOCK_K // 2 // even_scale.shape[1])
            weights = low_half(centred >> 16 * odd, tl.float16).to(tl.float32) * factor
            tl.store(out + k.to(tl.int64) * N + column, weights, mask=live & below(k, K, K_ALIGN >= BLOCK_K))
