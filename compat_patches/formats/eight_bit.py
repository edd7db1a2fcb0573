"""One byte for each weight: FP8 or int8. A scale serves a block, a group, a channel or the whole tensor.

codes   float8_e4m3fn or int8 [N, K]
scales  float or E8M0 [ceil(N / block_rows), groups]. The last block of a row or a column may be short
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .bit_fields import ceil_div
from .layout import FLOATS, Cut, Layout, Tensors, TensorSpec
from .minifloats import E4M3, E8M0, decoded, from_e4m3
from .rows import RowLayout


@dataclass(frozen=True)
class EightBitLayout(RowLayout):
    supported_bits = (8,)
    codes_dtype: ClassVar[torch.dtype]
    divisor: ClassVar[int] = 1  # of every scale

    block_rows: int  # outputs that share a scale. 0 for all, so that layers of any width are of one kind

    def tensor_specs(self) -> dict[str, TensorSpec]:
        rows = ceil_div(self.out_features, self.block_rows) if self.block_rows else 1
        cuts = (
            Cut(1, self.group_size) if self.groups > 1 else None,
            Cut(0, self.block_rows) if self.block_rows else None,
        )
        return {
            "codes": TensorSpec(self.shape[::-1], (self.codes_dtype,), (Cut(1), Cut(0))),
            "scales": TensorSpec((rows, self.groups), (*FLOATS, *E8M0), cuts, any_rank=True),
        }

    def scales(self, tensors: Tensors, rows: slice, dtype: torch.dtype) -> Tensor:
        scales = decoded(tensors["scales"].reshape(-1, self.groups), dtype) / self.divisor
        row = torch.arange(rows.start, rows.stop, device=scales.device) // (self.block_rows or self.out_features)
        return scales[row][:, torch.arange(0, self.in_features, self.run, device=scales.device) // self.group_size]

    def prepare_slice(
        self, tensors: Tensors, axis: int, start: int, stop: int
    ) -> tuple[Layout, Tensors, dict[str, Cut]]:
        if self.groups > 1:  # then both dimensions count
            tensors = {**tensors, "scales": tensors["scales"].reshape(-1, self.groups)}
        return super().prepare_slice(tensors, axis, start, stop)


class Fp8Layout(EightBitLayout):
    name, codes_dtype = "fp8", E4M3

    def values(self, tensors: Tensors, rows: slice, dtype: torch.dtype) -> Tensor:
        return from_e4m3(tensors["codes"][rows], dtype).contiguous()


class Int8Layout(EightBitLayout):
    name, codes_dtype = "int8", torch.int8

    def values(self, tensors: Tensors, rows: slice, dtype: torch.dtype) -> Tensor:
        return tensors["codes"][rows].to(dtype).contiguous()
