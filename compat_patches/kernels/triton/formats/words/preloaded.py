"""What matmul/jit/preloaded.py needs of the two word layouts of 4-bit integers. See language/fragments.py first.

    sums[n] = sum over groups of  scale[group, n] * (sum of x[k] * code[k, n]  -  zero[group, n] * sum of x[k])

In a step each thread holds 32 words, and ends up with sums for four neighbouring columns. The format adds to META:

    zero_of(bits, column, zeros, META)
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...language.fragments import after_all_loads, from_lane, load_once, mma, picked
from ...language.half2 import mask_and_set, pick_bytes, widened
from ...language.tile_ops import in_register, quotient


class PreloadedWords(NamedTuple):
    """Loads give tuples of registers. `end` is the first input that is not the program's."""

    load_weights: Any  # (qweight, scales, zeros, tile, step, N, end, META)
    load_inputs: Any  # (x, step, end, META)
    multiply: Any  # (weights, inputs, scales, zeros, tile, META): [4, 1, THREADS] sums


@triton.jit
def code_pairs(words: tl.tensor, NIBBLE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """That nibble of each half, 0 or 1, as a pair of floats: code * 2**-20 in float16, and 128 + code in bfloat16."""
    if DTYPE == tl.float16:  # subnormal numbers. A left shift runs on the multiplier, which is idle
        pairs = (words if NIBBLE == 1 else words << 4) & 0x00F000F0
    else:
        pairs = mask_and_set(words >> 4 * NIBBLE, 0x000F000F, 0x43004300)
    return pairs


@triton.jit
def add_inputs(b0: tl.tensor, b1: tl.tensor, d: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """Each column of B is added up by a product with ones."""
    ones = tl.full(b0.shape, 0x3C003C00 if DTYPE == tl.float16 else 0x3F803F80, tl.int32)
    return mma(ones, ones, ones, ones, b0, b1, d[0], d[1], d[2], d[3], DTYPE, False)


@triton.jit
def load_group(
    scales: tl.tensor, zeros: tl.tensor, k: tl.tensor, column: tl.tensor, N: tl.tensor, end: tl.tensor,
    META: tl.constexpr,
) -> tl.tuple:
    """The bits of input k's scales and zero points, for four columns. Beyond the weight the scales are 0."""
    live, two = (k < end) & (column < N), tl.arange(0, 2)[:, None, None]
    place = (quotient(k, META.value.GROUP_SIZE) if META.value.GROUP_SIZE > 0 else k * 0) * N + column
    zero = zeros + quotient(place, 8) if zeros.dtype.element_ty == tl.int32 else zeros + place + 2 * two
    return load_once(scales + place + 2 * two, live, 1)[0], load_once(zero, live, 1)[0]


@triton.jit
def four_floats(pairs: tl.tensor, tensor: tl.tensor) -> tl.tensor:
    """From two pairs of that tensor's elements."""
    first, second = picked(pairs, 0), picked(pairs, 1)
    return widened(by_column(first, first >> 16, second, second >> 16), tensor.dtype.element_ty)


@triton.jit
def scaled(
    products: tl.tensor, inputs: tl.tensor, group: tl.tuple, scales: tl.tensor, zeros: tl.tensor, column: tl.tensor,
    META: tl.constexpr,
) -> tl.tensor:
    """From the sums of x * `code_pairs` and of x."""
    zero = META.value.zero_of(group[1], column + tl.arange(0, 4)[:, None, None], zeros, META)
    centred = products * 2.0**20 - zero * inputs if META.value.DTYPE == tl.float16 else products - (zero + 128) * inputs
    return centred * four_floats(group[0], scales)


@triton.jit
def by_column(c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, c3: tl.tensor) -> tl.tensor:
    four = tl.arange(0, 4)[:, None, None]
    return tl.where(four < 2, tl.where(four == 0, c0, c1), tl.where(four == 2, c2, c3))


@triton.jit
def place_of_thread(tile: tl.tensor, step: tl.tensor, META: tl.constexpr) -> tl.tuple:
    """Its lane, the first of its four columns, and its warp's first input."""
    thread = tl.arange(0, 32 * META.value.NUM_WARPS)[None, None, :]
    column = tile * META.value.BLOCK_N + thread % 32 // (128 // META.value.BLOCK_N) * 4
    return thread % 32, column, step * META.value.BLOCK_K + thread // 32 * (META.value.BLOCK_K // META.value.NUM_WARPS)


@triton.jit
def weights_along_k(
    qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, tile: tl.tensor, step: tl.tensor, N: tl.tensor,
    end: tl.tensor, META: tl.constexpr,
) -> tl.tuple:
    """A warp takes 32 columns, and eight runs of 32 inputs. Lane 4 g + t has word t of each run."""
    lane, column, start = place_of_thread(tile, step, META)
    own_runs = lane % 4 * 64 + tl.arange(0, 2 if META.value.RUN < 64 else 1)[None, :, None] * 32
    group, run = load_group(scales, zeros, start + own_runs, column, N, end, META), tl.arange(0, 8)[:, None, None]
    words = qweight + (quotient(start, 8) + lane % 4) * N + column + run * 4 * N
    return group, load_once(words, run * 32 < end - start, 4)


@triton.jit
def inputs_along_k(x: tl.tensor, step: tl.tensor, end: tl.tensor, META: tl.constexpr) -> tl.tuple:
    """Column g of B is run g."""
    lane, _column, start = place_of_thread(0, step, META)
    return load_once(x + tl.minimum(start + lane * 8, end - 8), None, 4)


@triton.jit
def add_two_columns(top: tl.tensor, bottom: tl.tensor, x: tl.tuple, d: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    for half in tl.static_range(2):
        t, b = top >> 8 * half, bottom >> 8 * half
        d = mma(
            code_pairs(t, 0, DTYPE), code_pairs(t, 1, DTYPE), code_pairs(b, 0, DTYPE), code_pairs(b, 1, DTYPE),
            x[2 * half], x[2 * half + 1], d[0], d[1], d[2], d[3], DTYPE, False,
        )
    return d


@triton.jit
def multiply_along_k(
    weights: tl.tuple, inputs: tl.tuple, scales: tl.tensor, zeros: tl.tensor, tile: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    """For each run the other columns of B are zero. So D keeps the runs apart, and lane t gets 2 t and 2 t + 1."""
    DTYPE: tl.constexpr = META.value.DTYPE
    lane, column, _start = place_of_thread(tile, 0, META)
    own_run, group, words = after_all_loads(lane // 4), weights[0], weights[1]
    # A pair of codes is those of the inputs i and i + 4.
    x0, x1 = pick_bytes(inputs[0], inputs[2], 0x5410), pick_bytes(inputs[0], inputs[2], 0x7632)
    x2, x3 = pick_bytes(inputs[1], inputs[3], 0x5410), pick_bytes(inputs[1], inputs[3], 0x7632)
    zero = tl.zeros(lane.shape, tl.float32)
    left = (zero, zero, zero, zero)
    right, totals = left, add_inputs(x2, x3, add_inputs(x0, x1, left, DTYPE), DTYPE)
    for run in tl.static_range(8):
        is_own = in_register((own_run == run).to(tl.int32))  # so that it is a product, and spares the integer unit
        x = (x0 * is_own, x1 * is_own, x2 * is_own, x3 * is_own)
        left = add_two_columns(picked(words[0], run), picked(words[1], run), x, left, DTYPE)
        right = add_two_columns(picked(words[2], run), picked(words[3], run), x, right, DTYPE)
    even, odd = by_column(left[0], left[2], right[0], right[2]), by_column(left[1], left[3], right[1], right[3])
    if META.value.RUN < 64:
        is_even = tl.arange(0, 2)[None, :, None] == 0
        products, total = tl.where(is_even, even, odd), tl.where(is_even, totals[0], totals[1])
    else:
        products, total = even + odd, totals[0] + totals[1]
    return tl.sum(scaled(products, total, group, scales, zeros, column, META), 1)[:, None, :]


@triton.jit
def weights_along_n(
    qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, tile: tl.tensor, step: tl.tensor, N: tl.tensor,
    end: tl.tensor, META: tl.constexpr,
) -> tl.tuple:
    """A warp takes 128 columns and 64 inputs. Lane 4 g + t has the words 2 g and 2 g + 1 of pair t of each eight."""
    lane, column, start = place_of_thread(tile, step, META)
    group, stride, live = load_group(scales, zeros, start, column, N, end, META), quotient(N, 8), start < end
    words = qweight + (start + lane % 4 * 2) * stride + tile * 16 + lane // 4 * 2
    words += tl.arange(0, 8)[:, None, None] * 8 * stride
    even, odd = load_once(words, live & (column < N), 2), load_once(words + stride, live & (column < N), 2)
    return group, (even[0], even[1], odd[0], odd[1])


@triton.jit
def inputs_along_n(x: tl.tensor, step: tl.tensor, end: tl.tensor, META: tl.constexpr) -> tl.tuple:
    """A pair for each lane."""
    lane, _column, start = place_of_thread(0, step, META)
    return (load_once(x + tl.minimum(start, end - 64) + lane * 2, None, 1)[0],)


@triton.jit
def multiply_along_n(
    weights: tl.tuple, inputs: tl.tuple, scales: tl.tensor, zeros: tl.tensor, tile: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    """A pair holds two columns' codes for one input. B's even columns pick the first, and its odd ones the second."""
    DTYPE: tl.constexpr = META.value.DTYPE
    lane, column, _start = place_of_thread(tile, 0, META)
    own_pair, group, words, is_even = after_all_loads(inputs[0]), weights[0], weights[1], lane // 4 % 2 == 0
    quad = tl.arange(0, 4)[None, :, None]  # of the 16 columns in a lane's words
    zero, zeros_by_quad = tl.zeros(lane.shape, tl.float32), tl.zeros((1, 4, lane.shape[2]), tl.float32)
    totals, d = (zero, zero, zero, zero), (zeros_by_quad, zeros_by_quad, zeros_by_quad, zeros_by_quad)
    x = own_pair
    for i in tl.static_range(8):
        x, before = from_lane(own_pair, 4 * i + lane % 4), x
        if i % 2 == 1:
            totals = add_inputs(before, x, totals, DTYPE)
        even = tl.where(quad < 2, picked(words[0], i), picked(words[1], i)) >> quad % 2 * 8
        odd = tl.where(quad < 2, picked(words[2], i), picked(words[3], i)) >> quad % 2 * 8
        d = mma(
            code_pairs(even, 0, DTYPE), code_pairs(odd, 0, DTYPE), code_pairs(even, 1, DTYPE),
            code_pairs(odd, 1, DTYPE), pick_bytes(x, x * 0, tl.where(is_even, 0x4410, 0x1044)),
            pick_bytes(x, x * 0, tl.where(is_even, 0x4432, 0x3244)), d[0], d[1], d[2], d[3], DTYPE, False,
        )
    own = tl.sum(tl.where(quad == lane % 4, by_column(d[0], d[1], d[2], d[3]), 0.0), 1)[:, None, :]
    return scaled(own, totals[0], group, scales, zeros, column, META)


PRELOADED_ALONG_K = PreloadedWords(weights_along_k, inputs_along_k, multiply_along_k)
PRELOADED_ALONG_N = PreloadedWords(weights_along_n, inputs_along_n, multiply_along_n)
