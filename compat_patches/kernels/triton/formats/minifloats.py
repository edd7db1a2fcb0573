"""Turns floats of eight bits and fewer into wider ones by moving their bits, which needs no such type in the GPU."""

import triton
import triton.language as tl

from ..language.half2 import multiply, pick_bytes


@triton.jit
def minifloat_pairs(
    low: tl.tensor, high: tl.tensor, EVEN: tl.constexpr, ODD: tl.constexpr, EXPONENT: tl.constexpr,
    MANTISSA: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:
    """The floats at the top of the bytes EVEN and ODD of high:low, too small by the difference of the types' biases.

    Each byte is sign-extended to its half, and shifted until its exponent ends where DTYPE's does. A subnormal number
    then stays one, so every code is exact.

        E2M1 in float16:   ssssssss seem....   ->   s000eem0 00000000
    """
    POINT: tl.constexpr = 10 if DTYPE == tl.float16 else 7
    MASK: tl.constexpr = (0x8000 | (2 ** (EXPONENT + MANTISSA) - 1) << POINT - MANTISSA) * 0x10001 - 2**32
    return pick_bytes(low, high, 0x8080 + ODD * 0x1100 + EVEN * 0x11) << POINT + EXPONENT - 7 & MASK


@triton.jit
def times_power_of_two(pairs: tl.tensor, POWER: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    FACTOR: tl.constexpr = (POWER + 15 << 10 if DTYPE == tl.float16 else POWER + 127 << 7) * 0x10001
    return multiply(pairs, pairs * 0 + FACTOR, pairs, DTYPE)


@triton.jit
def e8m0(bits: tl.tensor) -> tl.tensor:
    """The lowest byte as a float32. Byte 0 is a subnormal one."""
    return tl.maximum((bits & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
