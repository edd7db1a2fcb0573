"""Arithmetic on two 16-bit values held in one int32.

A tile of pairs is [BLOCK_N, BLOCK_K / 2]: the low half belongs to an even k, the high half to the
next k. That is how a tensor core wants its operand, so every instruction here serves two weights
and the result needs no shuffle. The interpreter cannot run PTX, so each has a second, plain form.
"""

import triton
import triton.language as tl

from .tile_ops import INTERPRETED, even_and_odd_columns, repeat_columns


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i of the result is the byte of high:low that nibble i of the selector names.

    Bytes 0 to 3 are those of `low`, and 4 to 7 those of `high`. So 0x3210 copies `low`, 0x5410 joins the lower halves
    of both, and adding 0x1111 to a selector moves every choice one byte up. A nibble with 8 added gives the sign of
    that byte, in all eight bits.
    """
    if INTERPRETED:
        place, source = tl.arange(0, 4), high.to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64)
        nibble = tl.expand_dims(tl.zeros_like(source) + selector, -1) >> 4 * place
        byte = tl.expand_dims(source, -1) >> (nibble & 7) * 8 & 255
        picked = tl.sum(tl.where(nibble & 8 == 0, byte, byte // 128 * 255) << 8 * place, -1).to(tl.int32)
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
        )
    return picked


@triton.jit
def select_bits(mask: tl.tensor, ones: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """The bits of `ones` where the mask is set, and else those of `zeros`, in one instruction."""
    if INTERPRETED:
        bits = ones & mask | zeros & (mask ^ -1)
    else:
        bits = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xca;", "=r,r,r,r", [mask, ones, zeros], tl.int32, True, 1
        )
    return bits


@triton.jit
def mask_and_set(pairs: tl.tensor, mask: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """pairs & mask | bits, in one instruction."""
    if INTERPRETED:
        result = pairs & mask | bits
    else:  # left to itself, the compiler spends two instructions
        result = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r", [pairs, mask, bits], tl.int32, True, 1
        )
    return result


@triton.jit
def low_half(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == tl.float16:  # Triton 3.1 cannot bitcast to a constexpr type
        floats = pairs.to(tl.int16).to(tl.float16, bitcast=True)
    else:
        floats = pairs.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return floats


@triton.jit
def to_floats(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """[a, b] pairs as [a, 2b] floats."""
    halves = tl.join(low_half(pairs, DTYPE), low_half(pairs >> 16, DTYPE))
    return tl.reshape(halves, (pairs.shape[0], pairs.shape[1] * 2))


@triton.jit
def from_float16(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Pairs of float16 as pairs of DTYPE. A detour through `to_floats` would go through shared memory."""
    if DTYPE != tl.float16:
        pairs = joined(widened(pairs, tl.float16), widened(pairs >> 16, tl.float16), DTYPE)
    return pairs


@triton.jit
def rounded(floats: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Each float32 as a low half."""
    if INTERPRETED and DTYPE == tl.bfloat16:  # its cast truncates, and loses subnormal numbers
        halves = floats.to(tl.int32, bitcast=True) + 0x8000 >> 16 & 0xFFFF
    else:
        halves = floats.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)
    return halves


@triton.jit
def joined(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Two float32 as a pair."""
    return rounded(low, DTYPE) | rounded(high, DTYPE) << 16


@triton.jit
def in_both_halves(floats: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """So written, it costs only the conversion: ptxas has the pair's users read one half twice."""
    if INTERPRETED:
        pairs = joined(floats, floats, DTYPE)
    else:
        halves = floats.to(DTYPE).to(tl.uint16, bitcast=True)
        pairs = tl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [halves], tl.int32, True, 1)
    return pairs


@triton.jit
def widened(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The low halves as float32. The interpreter's own cast would lose bfloat16's subnormal numbers."""
    return low_half(pairs, DTYPE).to(tl.float32) if DTYPE == tl.float16 else (pairs << 16).to(tl.float32, bitcast=True)


@triton.jit
def pair_up(values: tl.tensor, PAIRS: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """The values for even and for odd k, given one value for each k or one for each run of them."""
    if values.shape[1] > PAIRS:
        even, odd = even_and_odd_columns(values)
    else:
        even, odd = values, values
    return even, odd


@triton.jit
def from_floats(values: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """16-bit floats as [a, PAIRS] pairs, each value repeated as often as that takes."""
    even, odd = pair_up(values.to(tl.uint16, bitcast=True).to(tl.int32), PAIRS)
    return repeat_columns(even | odd << 16, PAIRS // even.shape[1])


@triton.jit
def from_halves(halves: tl.tensor) -> tl.tensor:
    """[a, 2b] int16 as [a, b] pairs."""
    if INTERPRETED:
        pairs = from_floats(halves, halves.shape[1] // 2)
    else:  # costs nothing where the two arrived in one register
        even, odd = even_and_odd_columns(halves)
        pairs = tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [even, odd], tl.int32, True, 1)
    return pairs


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        result = joined(widened(a, DTYPE) - widened(b, DTYPE), widened(a >> 16, DTYPE) - widened(b >> 16, DTYPE), DTYPE)
    elif DTYPE == tl.float16:
        result = tl.inline_asm_elementwise("sub.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)
    else:  # before Hopper, fma is the only bf16 arithmetic: b * -1 + a
        result = tl.inline_asm_elementwise(
            "{.reg .b32 m; mov.b32 m, 0xbf80bf80; fma.rn.bf16x2 $0, $2, m, $1;}",
            "=r,r,r", [a, b], tl.int32, True, 1,
        )
    return result


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, after: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`after` is an operand only so that the compiler cannot place the product ahead of it."""
    if INTERPRETED:
        result = joined(widened(a, DTYPE) * widened(b, DTYPE), widened(a >> 16, DTYPE) * widened(b >> 16, DTYPE), DTYPE)
    elif DTYPE == tl.float16:
        result = tl.inline_asm_elementwise("mul.f16x2 $0, $1, $2;", "=r,r,r,r", [a, b, after], tl.int32, True, 1)
    else:
        result = tl.inline_asm_elementwise(
            "{.reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z;}",
            "=r,r,r,r", [a, b, after], tl.int32, True, 1,
        )
    return result
