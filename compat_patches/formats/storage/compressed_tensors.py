"""compressed-tensors' `pack-quantized`, which is `gptq_v2` with every matrix transposed.

    weight_packed      int32 [N, K * bits / 32]
    weight_scale       float [N, groups], or [1] for the whole tensor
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
from .base import ACTIVATION_SCALES, Part, Storage
from .gptq_zeros import symmetric_zeros
from .rows import CODES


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


class SignedBytes(Transform):
    def apply(self, stored: Tensor) -> Tensor:
        return (stored ^ -128).contiguous().view(torch.int32).T

    def invert(self, tensor: Tensor) -> Tensor:
        return tensor.T.contiguous().view(torch.int8) ^ -128


@dataclass(frozen=True)
class ForEachOutput(Transform):
    """Repeats a tensor's only scale or zero point, and then applies `then`."""

    then: Transform
    outputs: int
    shape: tuple[int, ...]

    def apply(self, stored: Tensor) -> Tensor:
        return self.then.apply(stored.reshape(1, 1).repeat(self.outputs, 1))

    def invert(self, tensor: Tensor) -> Tensor:
        return self.then.invert(tensor)[0].reshape(self.shape)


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
    lone_shape: tuple[int, ...] | None = None  # of the scale and the zero point, if the whole tensor has one

    def parts(self) -> dict[str, Part]:
        parts = {
            "weight_packed": Part("qweight", Transposed()),
            "weight_scale": Part("scales", self._spread(Transposed())),
        }
        if self.zero_point_type is not None:
            transform = SignedZeros(self.layout) if self.zero_point_type is torch.int8 else Transposed()
            parts["weight_zero_point"] = Part("zeros", self._spread(transform))
        return {**parts, "weight_g_idx": Part("g_idx")} if self.has_g_idx else parts

    def specs(self) -> dict[str, TensorSpec]:
        specs = {
            name: TensorSpec(spec.shape[::-1], spec.dtypes, castable=spec.castable)
            for name, spec in super().specs().items()
        }
        if self.lone_shape is not None:
            specs["weight_scale"] = specs["weight_scale"]._replace(shape=self.lone_shape)
        if self.zero_point_type is torch.int8:
            specs["weight_zero_point"] = TensorSpec(specs["weight_scale"].shape, (torch.int8,))
        return specs

    def records(self) -> Mapping[str, object]:
        unused = ACTIVATION_SCALES if self.has_g_idx else ("weight_g_idx", *ACTIVATION_SCALES)  # that may be all -1
        return {"weight_shape": [self.layout.out_features, self.layout.in_features], **dict.fromkeys(unused)}

    def implied(self, device: torch.device) -> dict[str, Tensor]:
        if self.zero_point_type is not None:
            return {}
        return {"zeros": symmetric_zeros(self.layout.bits, self.layout.groups, self.layout.out_features, device)}

    def _spread(self, then: Transform) -> Transform:
        return then if self.lone_shape is None else ForEachOutput(then, self.layout.out_features, self.lone_shape)


class SignedBytesStorage(CompressedTensorsStorage):
    """`int-quantized` with zero points or act-order. The codes are int8 [N, K], and so four to a word of the layout."""

    def parts(self) -> dict[str, Part]:
        _, *others = super().parts().items()
        return {CODES: Part("qweight", SignedBytes()), **dict(others)}

    def specs(self) -> dict[str, TensorSpec]:
        return {**super().specs(), CODES: TensorSpec(self.layout.shape[::-1], (torch.int8,))}
