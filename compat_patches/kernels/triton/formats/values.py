"""Turns pairs of integer codes into pairs of floats, less their zero points. half2.py explains pairs.

A word layout says where it has left each code by a `unit`, which marks the code's lowest bit in each half of the pair.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..language.half2 import from_floats, mask_and_set, subtract, to_floats
from ..language.tile_ops import INTERPRETED, repeat_columns


@triton.jit
def float_bias(unit: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The pair of floats into whose low mantissa bits a code is set. It then reads as that float plus itself.

    In fp16 a field may start at bit 4, which saves a shift.

        fp16 0x6400 | code:  0 11001 000000cccc = 1024 + code
        fp16 0x5400 | code:  0 10101 00cccc0000 =   64 + code
        bf16 0x4300 | code:  0 10000110 000cccc =  128 + code
    """
    return (0x64006400 if DTYPE == tl.float16 else 0x43004300) - (unit & 0x00100010) * 0x100


@triton.jit
def with_bias(codes: tl.tensor, unit: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Pairs of `float_bias + code`, with no integer-to-float conversion. The other bits may hold anything."""
    return mask_and_set(codes, unit * (2**BITS - 1), float_bias(unit, DTYPE))


@triton.jit
def subtract_zeros(
    codes: tl.tensor, zeros: tl.tensor, unit: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Pairs of `code - zero`, exactly: both get the bias, which cancels. `zeros` may have a pair for each run of k."""
    zeros = repeat_columns(with_bias(zeros, unit, BITS, DTYPE), codes.shape[1] // zeros.shape[1])
    return subtract(with_bias(codes, unit, BITS, DTYPE), zeros, DTYPE)


@triton.jit
def subtract_fractions(
    codes: tl.tensor, zeros: tl.tensor, unit: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The same for zeros that are floats. A fraction would be lost beside the bias, so the two are taken off apart."""
    codes = subtract_zeros(codes, tl.zeros((codes.shape[0], 1), tl.int32), unit, BITS, DTYPE)
    return subtract(codes, from_floats(zeros.to(DTYPE), codes.shape[1]), DTYPE)


FRACTION = tl.constexpr(2.0**-9)  # of `code - zero`, which `subtract_and_shrink` gives


@triton.jit
def subtract_and_shrink(codes: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """fp16 pairs of (code - zero) * FRACTION, as fast as `subtract_zeros`, whose bias would round a fractional zero.

    The low half has its code at bit 0, and the high half at bit 4. Masked, they read as the subnormal numbers
    code * 2**-24 and code * 2**-20. One multiply-add scales them by 2**15 and 2**11, and takes the zero off.
    """
    codes &= 0x00F0000F
    zeros = from_floats((zeros.to(tl.float32) * -FRACTION).to(tl.float16), codes.shape[1])
    if INTERPRETED:
        factor = tl.where(tl.arange(0, 2 * codes.shape[1])[None, :] % 2 == 0, 2.0**15, 2.0**11)
        exact = to_floats(codes, tl.float16).to(tl.float32) * factor + to_floats(zeros, tl.float16).to(tl.float32)
        result = from_floats(exact.to(tl.float16), codes.shape[1])
    else:
        result = tl.inline_asm_elementwise(
            "{.reg .b32 f; mov.b32 f, 0x68007800; fma.rn.f16x2 $0, $1, f, $2;}",
            "=r,r,r", [codes, zeros], tl.int32, True, 1,
        )
    return result


@triton.jit
def as_subnormal(words: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """For the loops without tensor cores: code * 2**(shift - 149), where the code starts at bit `shift`.

    Converting an integer to a float is slow. But a word with all except one code masked off, read as a float, already
    is that subnormal number, if the code ends below bit 24. So a weight costs one AND and one multiply-add. The inputs
    are multiplied by UP to keep the products in range, and the sums by BACK.
    """
    return (words & mask).to(tl.float32, bitcast=True)


UP = tl.constexpr(2.0**90)
BACK = tl.constexpr(2.0 ** (149 - 90))
