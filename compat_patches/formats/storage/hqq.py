"""HQQ as its own library saves a layer, which is what transformers' `HqqConfig` writes.

The [N, K] codes are reshaped so that each group is a row (axis 1) or a column (axis 0). That matrix is cut into as many
bands of rows as a word has fields, and a word takes the same place of each band, the first band in its highest field.

    W_q    uint8 [N * K / group_size / bands, group_size] for axis 1. At 3 bits int32, with ten bands
    scale  float [N * K / group_size, 1]
    zero   as the scale

    bit   7    3   0
         +----+----+
    band | 0  | 1  |    at 4 bits, for axis 1: outputs n and n + N / 2 of one input
         +----+----+
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..affine import AffineLayout
from ..bit_fields import ceil_div
from ..form import Transform
from ..layout import FLOATS, INPUTS, TensorSpec
from .base import Part, Storage

_FIELD_BITS = {1: 1, 1.58: 2, 2: 2, 3: 3, 4: 4, 5: 8, 6: 8, 8: 8}  # by `nbits`
_OF_NO_EFFECT = (
    "compute_dtype encoded_state_dict offload_meta optimize packing round_zero stores_quant_config unpack_view_dtype"
)


@dataclass(frozen=True)
class HqqStorage(Storage):
    """The layout is `FloatZerosLayout` for axis 1, and `HqqLayout` for axis 0."""

    tensor_names: ClassVar = {"qweight": "W_q", "scales": "scale", "zeros": "zero"}

    layout: AffineLayout
    nbits: float

    @staticmethod
    def bits_in_memory(nbits: float) -> int | None:
        """The kernels have no fields of one bit. None for a width that HQQ does not have."""
        return max(_FIELD_BITS[nbits], 2) if nbits in _FIELD_BITS else None

    @property
    def bits(self) -> float:
        return self.nbits

    def parts(self) -> dict[str, Part]:
        groups = _Groups(self)
        return {"W_q": Part("qweight", _Bands(self)), "scale": Part("scales", groups), "zero": Part("zeros", groups)}

    def specs(self) -> dict[str, TensorSpec]:
        rows, columns = self._grouped_shape
        per_group = TensorSpec((rows, 1) if self._groups_are_rows else (1, columns), FLOATS, castable=True)
        words = TensorSpec((ceil_div(rows, len(self._shifts)), columns), (self._word_type,))
        return {"W_q": words, "scale": per_group, "zero": per_group}

    def records(self) -> Mapping[str, object]:
        return {
            "shape": [self.layout.out_features, self.layout.in_features],
            "nbits": self.nbits if isinstance(self.nbits, int) else None,
            "group_size": self.layout.group_size,
            "axis": int(self._groups_are_rows),
            "channel_wise": 1,
            **dict.fromkeys(("view_as_float", "quant_scale", "quant_zero"), 0),
            **dict.fromkeys(_OF_NO_EFFECT.split()),
        }

    def check(self, stored: Mapping[str, Tensor]) -> None:
        super().check(stored)
        if self.layout.shape[self.layout.grouped_axis] % self.layout.group_size:
            raise ValueError(f"the groups of {self} run over the edge of its matrix, which is not supported")

    @property
    def _groups_are_rows(self) -> bool:
        return self.layout.grouped_axis == INPUTS

    @property
    def _grouped_shape(self) -> tuple[int, int]:
        size = self.layout.group_size
        groups = self.layout.in_features * self.layout.out_features // size
        return (groups, size) if self._groups_are_rows else (size, groups)

    @property
    def _word_type(self) -> torch.dtype:
        return torch.int32 if self.nbits == 3 else torch.uint8

    @property
    def _shifts(self) -> range:
        """The lowest bit of each band's field."""
        bits = _FIELD_BITS[self.nbits]
        return range(27 if bits == 3 else 8 - bits, -1, -bits)


@dataclass(frozen=True)
class _Bands(Transform):
    storage: HqqStorage

    def apply(self, stored: Tensor) -> Tensor:
        storage = self.storage
        (k, n), mask = storage.layout.shape, 2 ** _FIELD_BITS[storage.nbits] - 1
        codes = torch.cat([(stored >> shift & mask).to(torch.uint8) for shift in storage._shifts])
        return self._packed(codes[: storage._grouped_shape[0]].view(n, k))

    def invert(self, tensor: Tensor) -> Tensor:
        storage, layout, bands = self.storage, self.storage.layout, len(self.storage._shifts)
        codes = layout.unpack_codes(tensor, 0, layout.in_features).to(storage._word_type)
        codes = codes.T.reshape(storage._grouped_shape)
        words = codes.new_zeros(storage.specs()["W_q"].shape)
        for band, shift in zip(pad(codes, (0, 0, 0, -len(codes) % bands)).chunk(bands), storage._shifts):
            words |= band << shift
        return words

    def _packed(self, codes: Tensor) -> Tensor:
        """`pack_codes` of [N, K] bytes. The usual layers are packed as bytes, in a quarter of the memory."""
        layout = self.storage.layout
        if not self.storage._groups_are_rows or layout.bits == 3 or layout.in_features % 32:
            return layout.pack_codes(codes.T)
        first, *others = codes.unflatten(1, (-1, 8 // layout.bits)).unbind(-1)
        packed: Tensor = first.contiguous()
        for place, field in enumerate(others, 1):
            packed |= field << place * layout.bits
        return packed.view(torch.int32).T


@dataclass(frozen=True)
class _Groups(Transform):
    """For the scales, and for the zero points."""

    storage: HqqStorage

    def apply(self, stored: Tensor) -> Tensor:
        k, n = self.storage.layout.shape
        return stored.reshape(n, -1).T if self.storage._groups_are_rows else stored.reshape(-1, k)

    def invert(self, tensor: Tensor) -> Tensor:
        return tensor.T.reshape(-1, 1) if self.storage._groups_are_rows else tensor.reshape(1, -1)
