"""compressed-tensors' `pack-quantized`, which is `gptq_v2` with every matrix transposed.

    weight_packed      int32 [N, K * bits / 32]
    weight_scale       float [N, groups]
    weight_zero_point  int32 [N * bits / 32, groups], or in early releases int8 [N, groups]. Absent if symmetric
    weight_g_idx       int32 [K], only with `actorder: group`
    weight_shape       [N, K]

Its codes and zero points are signed. It packs both with 2**(bits - 1) added, which cancels in `code - zero`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..layout import TensorSpec
from ..weight import PackedWeight
from .base import Storage
from .gptq_zeros import symmetric_zeros


@dataclass(frozen=True)
class CompressedTensorsStorage(Storage):
    repacks = True
    tensor_names: ClassVar = {
        "qweight": "weight_packed",
        "scales": "weight_scale",
        "zeros": "weight_zero_point",
        "g_idx": "weight_g_idx",
    }

    zero_point_type: torch.dtype | None  # None if no zero points are stored
    has_g_idx: bool

    def specs(self) -> dict[str, TensorSpec]:
        specs = {
            self.tensor_names[field]: TensorSpec(spec.shape[::-1], spec.dtypes)
            for field, spec in self.layout.tensor_specs().items()
        }
        if self.zero_point_type is None:
            del specs["weight_zero_point"]
        elif self.zero_point_type is torch.int8:
            specs["weight_zero_point"] = TensorSpec(specs["weight_scale"].shape, (torch.int8,))
        if not self.has_g_idx:
            del specs["weight_g_idx"]
        return specs

    def records(self) -> Mapping[str, object]:
        shape = {"weight_shape": [self.layout.out_features, self.layout.in_features]}
        return shape if self.has_g_idx else {**shape, "weight_g_idx": None}  # it may be there, filled with -1

    def read(self, tensors: Mapping[str, Tensor]) -> PackedWeight:
        layout, words = self.layout, tensors["weight_packed"]
        if self.zero_point_type is None:
            zeros = symmetric_zeros(layout.bits, layout.groups, layout.out_features, words.device)
        elif self.zero_point_type is torch.int8:
            zeros = layout.pack_zeros(tensors["weight_zero_point"].T.int() + 2 ** (layout.bits - 1))
        else:
            zeros = tensors["weight_zero_point"].T
        g_idx = tensors["weight_g_idx"] if self.has_g_idx else None
        return PackedWeight(layout, words.T, tensors["weight_scale"].T, zeros, g_idx)

    def write(self, weight: PackedWeight) -> dict[str, Tensor]:
        tensors = {"weight_packed": weight.qweight.T, "weight_scale": weight.scales.T}
        if self.zero_point_type is torch.int8:
            signed = self.layout.unpack_zeros(weight.zeros) - 2 ** (self.layout.bits - 1)
            tensors["weight_zero_point"] = signed.to(torch.int8).T
        elif self.zero_point_type is not None:
            tensors["weight_zero_point"] = weight.zeros.T
        if weight.g_idx is not None:
            tensors["weight_g_idx"] = weight.g_idx
        return tensors
