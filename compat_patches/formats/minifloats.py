"""Floats of eight bits and fewer, read from their bytes, which works on any device and release of torch.

          bit  7   6       3   2     0
              +---+-----------+-------+
    E4M3      | s |  exponent | mant. |    bias 7, up to 448
              +---+-----------+-------+
    E8M0      |       exponent        |    2 ** (byte - 127)
              +-----------------------+

E4M3's two NaNs, which no quantizer writes, read as 480 and -480. A checkpoint that holds one is refused.
"""

from __future__ import annotations

import array
import functools

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E8M0 = (torch.uint8, *filter(None, [getattr(torch, "float8_e8m0fnu", None)]))  # that type is from torch 2.7

E2M1_VALUES = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


def from_e4m3(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """In a float16's places, the bits read 256 times too small. A CPU moves them faster than torch's cast converts."""
    halves = codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
    return halves.view(torch.float16).to(dtype).mul_(256)


def from_e2m1(pairs: Tensor, dtype: torch.dtype) -> Tensor:
    """[a, b] bytes as [a, 2b] values. It needs no table from the host, so a CUDA graph can hold it."""
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).to(torch.int16)
    return ((codes & 7) << 9 | -(codes >> 3) << 15).view(torch.float16).to(dtype).mul_(2**14)


def from_e8m0(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Byte 0 is a subnormal float32."""
    return (codes.view(torch.uint8).int() << 23).clamp_(min=1 << 22).view(torch.float32).to(dtype)


def decoded(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Scales of any type."""
    if scales.dtype in E8M0:
        return from_e8m0(scales, dtype)
    return from_e4m3(scales, dtype) if scales.dtype is E4M3 else scales.detach().to(dtype)


def look_up_nibbles(pairs: Tensor, table: tuple[float, ...], high_first: bool, dtype: torch.dtype) -> Tensor:
    """[a, b] bytes as [a, 2b] values. One look-up serves both codes of a byte."""
    both = torch.frombuffer(_byte_table(table, high_first), dtype=torch.int64).to(pairs.device)
    return both.index_select(0, pairs.flatten().int()).view(torch.float32).view(len(pairs), -1).to(dtype)


@functools.cache
def _byte_table(table: tuple[float, ...], high_first: bool) -> array.array[float]:
    """No tensor, which would keep the modes of the call that first needed it."""
    return array.array(
        "f", [table[code] for byte in range(256) for code in divmod(byte, 16)[:: 1 if high_first else -1]]
    )
