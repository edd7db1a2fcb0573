"""FP8, int8 and FP4. All their writers store the same bytes, which the kernels read in place, and only names differ."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from .base import ACTIVATION_SCALES, Part, Storage

# What a layer calls the codes that a file calls `weight`, since a layer's `weight` is the dense matrix.
CODES = "weight_codes"


@dataclass(frozen=True)
class RowStorage(Storage):
    names: tuple[str, ...]  # of the tensors that the layout declares, in its order
    scales_shape: tuple[int, ...]  # in the file, which may add or drop dimensions of size 1

    def parts(self) -> dict[str, Part]:
        return dict(zip(self.names, map(Part, self.layout.tensor_specs())))

    def records(self) -> Mapping[str, object]:
        """Early releases of compressed-tensors also saved zero points of 0, and a `g_idx` of -1."""
        shape = [self.layout.out_features, self.layout.in_features]
        return {"weight_shape": shape, **dict.fromkeys(("weight_zero_point", "weight_g_idx", *ACTIVATION_SCALES))}

    def check(self, stored: Mapping[str, Tensor]) -> None:
        super().check(stored)
        zero_point = stored.get("weight_zero_point")
        if zero_point is not None and not zero_point.is_meta and zero_point.float().any():
            raise ValueError(f"weight_zero_point is not 0, and {self} has no zero points")

    def write(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return super().write({**tensors, "scales": tensors["scales"].reshape(self.scales_shape)})

    def __str__(self) -> str:
        k, n = self.layout.shape
        block = f"{getattr(self.layout, 'block_rows', 1) or n} by {self.layout.group_size}"
        return f"an {self.layout.name.upper()} layer with {k} inputs, {n} outputs and a scale for each {block}"
