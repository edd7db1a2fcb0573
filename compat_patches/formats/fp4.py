"""E2M1 codes, whose magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.

codes         uint8 [N, K / 2]
scales        MXFP4: E8M0 [N, K / 32]. NVFP4: float8_e4m3fn [N, K / 16]
global_scale  NVFP4 only: one float32

bit     7   6   5   4   3   2   1   0
      +---+-------+---+---+-------+---+
      | s | expo. | m | s | expo. | m |
      +---+-------+---+---+-------+---+
input |     2 j + 1   |      2 j      |    in byte j of a row
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .layout import Cut, Tensors, TensorSpec
from .minifloats import E2M1_VALUES, E4M3, E8M0, decoded, from_e2m1, look_up_nibbles
from .rows import RowLayout


class Fp4Layout(RowLayout):
    supported_bits = (4,)

    def size_multiples(self) -> tuple[int, int]:
        return self.group_size, 1

    def specs_with(self, scale_dtypes: tuple[torch.dtype, ...]) -> dict[str, TensorSpec]:
        k, n = self.shape
        return {
            "codes": TensorSpec((n, k // 2), (torch.uint8, torch.int8), (Cut(1, 2), Cut(0))),
            "scales": TensorSpec((n, self.groups), scale_dtypes, (Cut(1, self.group_size), Cut(0))),
        }

    def values(self, tensors: Tensors, rows: slice, dtype: torch.dtype) -> Tensor:
        pairs = tensors["codes"][rows].view(torch.uint8)
        return look_up_nibbles(pairs, E2M1_VALUES, False, dtype) if pairs.is_cpu else from_e2m1(pairs, dtype)

    def scales(self, tensors: Tensors, rows: slice, dtype: torch.dtype) -> Tensor:
        return decoded(tensors["scales"][rows], dtype)


class Mxfp4Layout(Fp4Layout):
    name = "mxfp4"

    def tensor_specs(self) -> dict[str, TensorSpec]:
        return self.specs_with(E8M0)


@dataclass(frozen=True)
class Nvfp4Layout(Fp4Layout):
    name = "nvfp4"

    divides: int  # by the global scale, as in compressed-tensors. ModelOpt's multiplies

    def tensor_specs(self) -> dict[str, TensorSpec]:
        return {**self.specs_with((E4M3,)), "global_scale": TensorSpec((), (torch.float32,), any_rank=True)}

    def scales(self, tensors: Tensors, rows: slice, dtype: torch.dtype) -> Tensor:
        scales, second = super().scales(tensors, rows, dtype), decoded(tensors["global_scale"].reshape(()), dtype)
        return scales / second if self.divides else scales * second
