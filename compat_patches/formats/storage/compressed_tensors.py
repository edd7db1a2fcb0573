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

from ..affine import AffineLayout
from ..form import Transform
from ..layout import TensorSpec
from .base import Part, Storage
from .gptq_zeros import symmetric_zeros


class Transposed(Transform):
    def apply(self, stored: Tensor) -> Tensor:
        return stored.T

    def invert(self, tensor: Tensor) -> Tensor:
        return tensor.T


@dataclass(frozen=True)
class SignedZeros(Transform):
    """Zero points as int8 [N, groups]."""

    layout: AffineLayout

    def apply(self, stored: Tensor) -> Tensor:
        return self.layout.pack_zeros(stored.T.int() + 2 ** (self.layout.bits - 1))

    def invert(self, tensor: Tensor) -> Tensor:
        signed: Tensor = self.layout.unpack_zeros(tensor) - 2 ** (self.layout.bits - 1)
        return signed.to(torch.int8).T


@dataclass(frozen=True)
class CompressedTensorsStorage(Storage):
    tensor_names: ClassVar = {
        "qweight": "weight_packed",
        "scales": "weight_scale",
        "zeros": "weight_zero_point",
        "g_idx": "weight_g_idx",
    }

    layout: AffineLayout
    zero_point_type: torch.dtype | None  # None if no zero points are stored
    has_g_idx: bool

    def parts(self) -> dict[str, Part]:
        parts = {"weight_packed": Part("qweight", Transposed()), "weight_scale": Part("scales", Transposed())}
        if self.zero_point_type is not None:
            is_signed = self.zero_point_type is torch.int8
            parts["weight_zero_point"] = Part("zeros", SignedZeros(self.layout) if is_signed else Transposed())
        return {**parts, "weight_g_idx": Part("g_idx")} if self.has_g_idx else parts

    def specs(self) -> dict[str, TensorSpec]:
        specs = {
            name: TensorSpec(spec.shape[::-1], spec.dtypes, castable=spec.castable)
            for name, spec in super().specs().items()
        }
        if self.zero_point_type is torch.int8:
            specs["weight_zero_point"] = TensorSpec(specs["weight_scale"].shape, (torch.int8,))
        return specs

    def records(self) -> Mapping[str, object]:
        shape = {"weight_shape": [self.layout.out_features, self.layout.in_features]}
        return shape if self.has_g_idx else {**shape, "weight_g_idx": None}  # it may be there, filled with -1

    def implied(self, device: torch.device) -> dict[str, Tensor]:
        if self.zero_point_type is not None:
            return {}
        return {"zeros": symmetric_zeros(self.layout.bits, self.layout.groups, self.layout.out_features, device)}
