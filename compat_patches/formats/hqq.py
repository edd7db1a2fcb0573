"""HQQ as mixtral-offloading packs it. Groups run along the outputs: output n belongs to group n mod groups.

    qweight  uint8 [N * bits / 8, K], or at 3 bits int32 [ceil(N / 10), K]
    zeros    float [groups, K]
    scales   float [groups, K]

A word holds neighbouring outputs of one input, the first in its highest field.

    bit     7    3   0        7   5   3   1  0       31  29  26        2  0
           +----+----+       +---+---+---+---+      +---+---+---+ ... +---+
    output | 0  | 1  |       | 0 | 1 | 2 | 3 |      | - | 0 | 1 |     | 9 |
           +----+----+       +---+---+---+---+      +---+---+---+ ... +---+
             4 bits               2 bits                    3 bits
"""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from .affine import AffineLayout
from .bit_fields import ceil_div, extract, shifts
from .layout import FLOATS, OUTPUTS, Cut, Layout, Tensors, TensorSpec


class HqqLayout(AffineLayout):
    name = "hqq"
    supported_bits = (2, 3, 4)
    tensor_names: ClassVar = {"qweight": "qweight", "scales": "scales", "zeros": "zeros"}
    grouped_axis = OUTPUTS

    @property
    def codes_per_word(self) -> int:
        return 10 if self.bits == 3 else 8 // self.bits

    @property
    def word_rows(self) -> int:
        return ceil_div(self.out_features, self.codes_per_word)

    @property
    def _word_type(self) -> torch.dtype:
        return torch.int32 if self.bits == 3 else torch.uint8

    def tensor_specs(self) -> dict[str, TensorSpec]:
        codes = TensorSpec((self.word_rows, self.in_features), (self._word_type,), (Cut(1), None))
        per_group = TensorSpec((self.groups, self.in_features), FLOATS, (Cut(1), None), castable=True)
        return {"qweight": codes, "scales": per_group, "zeros": per_group}

    def prepare_slice(
        self, tensors: Tensors, axis: int, start: int, stop: int
    ) -> tuple[Layout, Tensors, dict[str, Cut]]:
        if axis == OUTPUTS:
            raise ValueError("its groups run along the outputs, as with HQQ's axis=0")
        return super().prepare_slice(tensors, axis, start, stop)

    def size_multiples(self) -> tuple[int, int]:
        return 1, self.group_size

    def plain_group_index(self, device: torch.device) -> Tensor:
        return torch.arange(self.out_features, dtype=torch.int32, device=device) % self.groups

    def unpack_codes(self, qweight: Tensor, start: int, stop: int) -> Tensor:
        codes = extract(qweight[:, None, start:stop], self._lowest_bits(qweight), self.bits)
        return codes.flatten(0, 1)[: self.out_features].T

    def pack_codes(self, codes: Tensor) -> Tensor:
        fields = pad(codes.int(), (0, -self.out_features % self.codes_per_word)).T.unflatten(0, (self.word_rows, -1))
        return torch.sum(fields << self._lowest_bits(codes), 1).to(self._word_type).contiguous()

    def unpack_zeros(self, zeros: Tensor) -> Tensor:
        return zeros

    def pack_zeros(self, zeros: Tensor) -> Tensor:
        return zeros.contiguous()

    def _lowest_bits(self, like: Tensor) -> Tensor:
        return shifts(self.codes_per_word, self.bits, like).flip(0)[:, None]
