"""AWQ's GEMM format. Groups run along the inputs, and a word holds eight neighbouring outputs of one input.

qweight  int32 [K, N/8]
qzeros   int32 [groups, N/8], packed in the same way
scales   float [groups, N]

bit     31   27   23   19   15   11   7    3   0
       +----+----+----+----+----+----+----+----+
output | 7  | 5  | 3  | 1  | 6  | 4  | 2  | 0  |
       +----+----+----+----+----+----+----+----+
"""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from .affine import AffineLayout
from .bit_fields import extract, shifts
from .layout import Cut, TensorSpec


class AwqLayout(AffineLayout):
    name = "awq"
    supported_bits = (4,)
    tensor_names: ClassVar = {"qweight": "qweight", "scales": "scales", "zeros": "qzeros"}

    def tensor_specs(self) -> dict[str, TensorSpec]:
        words = self.out_features // 8
        return {
            "qweight": TensorSpec((self.in_features, words), (torch.int32,), (Cut(0), Cut(1, 8))),
            "scales": self.scales_spec(),
            "zeros": TensorSpec((self.groups, words), (torch.int32,), (Cut(0, self.group_size), Cut(1, 8))),
        }

    def size_multiples(self) -> tuple[int, int]:
        return self.group_size, 8

    def unpack_codes(self, qweight: Tensor, start: int, stop: int) -> Tensor:
        return self.unpack_zeros(qweight[start:stop])

    def pack_codes(self, codes: Tensor) -> Tensor:
        return self.pack_zeros(codes)

    def unpack_zeros(self, zeros: Tensor) -> Tensor:
        return extract(zeros[:, :, None], _lowest_bits(zeros), 4).flatten(1)

    def pack_zeros(self, zeros: Tensor) -> Tensor:
        return torch.sum(zeros.int().unflatten(1, (-1, 8)) << _lowest_bits(zeros), -1, dtype=torch.int32)

    def masked_codes(self, qweight: Tensor, start: int, stop: int) -> Tensor:
        """The low halves of a row's bytes, and then their high halves."""
        pairs = qweight[start:stop].contiguous().view(torch.uint8)
        return (pairs[:, None] & pairs.new_tensor([[0x0F], [0xF0]])).flatten(1)

    def arrange_sums(self, sums: Tensor) -> Tensor:
        """Byte 2 * a + b of a word holds output 4 * b + a in its low half, and the next but one in its high half."""
        halves = sums.view(-1, 2, self.out_features // 8, 2, 2) / sums.new_tensor([1, 16]).view(2, 1, 1, 1)
        return halves.permute(0, 2, 4, 1, 3).reshape(sums.shape)


def _lowest_bits(like: Tensor) -> Tensor:
    """Where outputs 0 to 7 start in their word."""
    return (shifts(4, 4, like)[:, None] + shifts(2, 16, like)).flatten()
