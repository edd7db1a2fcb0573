"""One row times an act-order GPTQ weight, without tensor cores.

    out[n] = sum over k of x[k] * (code[k, n] - zero[g_idx[k], n]) * scale[g_idx[k], n] + bias[n]

Here every k has its own row of scales and zeros, five times the bytes of its codes. The matmul kernel
stages those from L2. This one gives half a warp one row of `qweight`, so that they are whole lines in L1.
"""

import triton
import triton.language as tl

from ...formats.scales import load_groups
from ...language.half2 import mask_and_set
from ...language.split_k import peek_counter, store_sums
from ...language.tile_ops import below, repeat_columns, words_in


@triton.jit
def field_as_float(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """2**23 plus the lowest field: 0x4B000000 is the float 2**23, whose last mantissa bit is worth 1."""
    return mask_and_set(words, 2**BITS - 1, 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["M", "splits", "has_bias", "N", "K", "groups", "period"])
def act_order_gemv_kernel(
    x: tl.tensor, out: tl.tensor, scratch: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    g_idx: tl.tensor, bias: tl.tensor, M: tl.tensor, splits: tl.tensor, has_bias: tl.tensor, N: tl.tensor,
    K: tl.tensor, groups: tl.tensor, period: tl.tensor, BITS: tl.constexpr, ZERO_OFFSET: tl.constexpr,
    N_ALIGN: tl.constexpr, K_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, NUM_WARPS: tl.constexpr,
) -> None:
    FIELDS: tl.constexpr = 32 // BITS
    N = N // N_ALIGN * N_ALIGN
    row, tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    steps = tl.cdiv(K, BLOCK_K)
    first, last = split * steps // splits, (split + 1) * steps // splits
    seen = peek_counter(scratch, splits)

    column = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    word, stride = tile * (BLOCK_N // FIELDS) + tl.arange(0, BLOCK_N // FIELDS)[None, :], words_in(N, N_ALIGN, BITS)
    across, live_across = column[None, :], column[None, :] < N
    depth = first * (BLOCK_K // FIELDS) + tl.arange(0, BLOCK_K // FIELDS)[:, None]
    end = tl.minimum(last * BLOCK_K, K) // FIELDS

    total = tl.zeros((BLOCK_K // FIELDS, BLOCK_N), tl.float32)
    following = tl.load(qweight + depth * N + across, mask=live_across & (depth < end), other=0)
    for _ in range(first, last):
        words, k, live = following, depth * FIELDS, below(depth, end, K_ALIGN >= BLOCK_K)
        depth += BLOCK_K // FIELDS
        following = tl.load(qweight + depth * N + across, mask=live_across & (depth < end), other=0)
        for i in tl.static_range(FIELDS):
            group = load_groups(g_idx + k + i, live, groups)
            given = tl.load(x + row * K + k + i, mask=live, other=0.0).to(tl.float32)
            scale = tl.load(scales + group * N + across, mask=live_across).to(tl.float32)
            zero = repeat_columns(tl.load(zeros + group * stride + word, mask=word < stride), FIELDS)
            zero = (zero >> tl.arange(0, BLOCK_N)[None, :] % FIELDS * BITS) + ZERO_OFFSET
            total += (field_as_float(words >> i * BITS, BITS) - field_as_float(zero, BITS)) * scale * given

    sums, rows = tl.sum(total, 0)[:, None], tl.full((1, 1), row, tl.int32)
    store_sums(sums, out, scratch, bias, seen, rows, rows < M, column, column < N, M, N, splits, has_bias, NUM_WARPS)
