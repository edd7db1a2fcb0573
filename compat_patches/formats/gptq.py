"""GPTQ's format. Groups run along the inputs. Codes are a stream of bits down each column, and zeros along each row.

    qweight  int32 [K * bits / 32, N]
    qzeros   int32 [groups, N * bits / 32]
    scales   float [groups, N]
    g_idx    int32 [K], the group of each input. With act-order, a group's inputs are not neighbours.

    bit     31   27   23   19   15   11   7    3   0
           +----+----+----+----+----+----+----+----+
    input  | 7  | 6  | 5  | 4  | 3  | 2  | 1  | 0  |    at 4 bits
           +----+----+----+----+----+----+----+----+

At 3 bits, 32 fields fill three words, and fields 10 and 21 each continue in the next word.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .affine import AffineLayout
from .bit_fields import ceil_div, pack_stream, shifts, unpack_stream
from .layout import Cut, TensorSpec


@dataclass(frozen=True)
class GptqLayout(AffineLayout):
    """A zero point is (stored + zero_offset) mod 2**bits. The offset is 1 in the first format, and 0 in `gptq_v2`."""

    name = "gptq"
    supported_bits = (2, 3, 4, 8)
    tensor_names: ClassVar = {"qweight": "qweight", "scales": "scales", "zeros": "qzeros", "g_idx": "g_idx"}

    zero_offset: int

    def tensor_specs(self) -> dict[str, TensorSpec]:
        (k, n), words, common = self.shape, (torch.int32,), math.gcd(self.bits, 32)
        run = 32 // common, self.bits // common  # so many fields fill so many whole words
        return {
            "qweight": TensorSpec((ceil_div(k * self.bits, 32), n), words, (Cut(0, *run), Cut(1))),
            "scales": self.scales_spec(),
            "zeros": TensorSpec(
                (self.groups, ceil_div(n * self.bits, 32)), words, (Cut(0, self.group_size), Cut(1, *run))
            ),
            "g_idx": TensorSpec((k,), (torch.int32, torch.int64), (Cut(0), None), optional=True),
        }

    def unpack_codes(self, qweight: Tensor, start: int, stop: int) -> Tensor:
        words = qweight[start * self.bits // 32 : ceil_div(stop * self.bits, 32)]
        return unpack_stream(words, self.bits)[: stop - start]

    def pack_codes(self, codes: Tensor) -> Tensor:
        return pack_stream(codes, self.bits)

    def unpack_zeros(self, zeros: Tensor) -> Tensor:
        stored = unpack_stream(zeros.T, self.bits)[: self.out_features].T
        return (stored + self.zero_offset) & ((1 << self.bits) - 1)

    def pack_zeros(self, zeros: Tensor) -> Tensor:
        stored = (zeros.int() - self.zero_offset) & ((1 << self.bits) - 1)
        return pack_stream(stored.T, self.bits).T.contiguous()

    def masked_codes(self, qweight: Tensor, start: int, stop: int) -> Tensor:
        """A word's last field would be read with a sign, so that one is moved down."""
        if self.bits == 3:
            return self.unpack_codes(qweight, start, stop)
        words, ones = qweight[start * self.bits // 32 : stop * self.bits // 32], 2**self.bits - 1
        fields = words[:, None] & (ones << shifts(32 // self.bits, self.bits, words))[:, None]
        torch.bitwise_and(words >> 32 - self.bits, ones, out=fields[:, -1])
        return torch.flatten(fields, 0, 1)

    def scale_inputs(self, x: Tensor) -> Tensor:
        if self.bits == 3:
            return x
        factors = x.new_tensor([*(0.5**shift for shift in range(0, 32 - self.bits, self.bits)), 1])
        return (x.reshape(-1, len(factors)) * factors).view(x.shape)
