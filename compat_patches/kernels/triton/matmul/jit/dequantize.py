"""The kernel that writes out a packed weight as a dense one. The grid is (tiles of columns, steps of K).

    out[k, n] = value[k, n] * scale[k, n]
"""

import triton
import triton.language as tl

from ...language.half2 import low_half, pair_up, to_floats
from ...language.hopper import pdl_wait
from ...language.tile_ops import below, repeat_columns


@triton.jit(do_not_specialize=["N", "K", "groups", "period"])
def dequantize_kernel(
    out: tl.tensor, w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor, w4: tl.tensor, w5: tl.tensor,
    N: tl.tensor, K: tl.tensor, groups: tl.tensor, period: tl.tensor, META: tl.constexpr,
) -> None:
    """Writes [K, N] if the codes are K_MAJOR, else [N, K]: either way in the order of the packed words."""
    BLOCK_K: tl.constexpr = META.value.BLOCK_K
    if META.value.USE_PDL:
        pdl_wait()
    N, K = N // META.value.N_ALIGN * META.value.N_ALIGN, K // META.value.K_ALIGN * META.value.K_ALIGN
    tile, start = tl.program_id(0), tl.program_id(1) * BLOCK_K
    values, scale = META.value.unpack(w0, w1, w2, w3, w4, w5, tile, start, N, K, groups, period, META)
    column = META.value.columns(tile, N, period, META)
    live = below(column, N, META.value.WHOLE_N)
    if META.value.SCALES_COLUMNS:
        scale = scale.to(tl.float32) * META.value.column_scales(w0, w1, w2, w3, w4, w5, column, live, META)[:, None]
    column, live = column[:, None], live[:, None]
    if META.value.K_MAJOR:
        even_scale, odd_scale = pair_up(scale.to(tl.float32), BLOCK_K // 2)
        for odd in tl.static_range(2):
            k = start + odd + 2 * tl.arange(0, BLOCK_K // 2)[None, :]
            factor = repeat_columns(odd_scale if odd == 1 else even_scale, BLOCK_K // 2 // even_scale.shape[1])
            weights = low_half(values >> 16 * odd, tl.float16).to(tl.float32) * factor
            tl.store(out + k.to(tl.int64) * N + column, weights, mask=live & below(k, K, META.value.WHOLE_K))
    else:
        k = start + tl.arange(0, BLOCK_K)[None, :]
        if scale.shape[1] < BLOCK_K:
            scale = repeat_columns(scale, BLOCK_K // scale.shape[1])
        weights = to_floats(values, tl.float16).to(tl.float32) * scale.to(tl.float32)
        tl.store(out + column.to(tl.int64) * K + k, weights, mask=live & below(k, K, META.value.WHOLE_K))
