"""GPTQ's codes with zero points that need not be whole numbers. No file has this format: HQQ is repacked into it.

qweight  int32 [K * bits / 32, N], as in gptq.py
zeros    float [groups, N]
scales   float [groups, N]
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from .gptq import GptqLayout
from .layout import TensorSpec


@dataclass(frozen=True)
class FloatZerosLayout(GptqLayout):
    name = "float-zeros"
    tensor_names: ClassVar = {"qweight": "qweight", "scales": "scales", "zeros": "zeros"}

    zero_offset: int = 0

    def tensor_specs(self) -> dict[str, TensorSpec]:
        specs = super().tensor_specs()
        return {"qweight": specs["qweight"], "scales": specs["scales"], "zeros": specs["scales"]}

    def unpack_zeros(self, zeros: Tensor) -> Tensor:
        return zeros

    def pack_zeros(self, zeros: Tensor) -> Tensor:
        return zeros.contiguous()
