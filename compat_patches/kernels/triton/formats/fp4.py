"""MXFP4 and NVFP4. A code times its scale is exact in either 16-bit type, if it is in range."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats import Layout, Mxfp4Layout, Nvfp4Layout
from ..language.half2 import widened
from ..language.tile_ops import quotient
from ..runtime.trial import Trial
from .minifloats import e8m0, minifloat_pairs, times_power_of_two
from .rows import RowTiling


@triton.jit
def tiny_pairs(codes: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """2**14 times too small in float16, and 2**126 times in bfloat16."""
    even = codes << 4
    p0, p1 = minifloat_pairs(even, codes, 0, 4, 2, 1, DTYPE), minifloat_pairs(even, codes, 1, 5, 2, 1, DTYPE)
    return p0, p1, minifloat_pairs(even, codes, 2, 6, 2, 1, DTYPE), minifloat_pairs(even, codes, 3, 7, 2, 1, DTYPE)


@triton.jit
def true_pairs(codes: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """An E8M0 scale may be too large to take the missing power of two as well."""
    POWER: tl.constexpr = 14 if DTYPE == tl.float16 else 126
    p0, p1, p2, p3 = tiny_pairs(codes, high, DTYPE, META)
    p0, p1 = times_power_of_two(p0, POWER, DTYPE), times_power_of_two(p1, POWER, DTYPE)
    return p0, p1, times_power_of_two(p2, POWER, DTYPE), times_power_of_two(p3, POWER, DTYPE)


@triton.jit
def scale_pointers(
    scales: tl.tensor, w3: tl.tensor, column: tl.tensor, k: tl.tensor, K: tl.tensor, META: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    pointers = scales + (column * (K // META.value.SCALE_RUN) + quotient(k, META.value.SCALE_RUN))
    return pointers, pointers


@triton.jit
def mxfp4_scale(
    bits: tl.tensor, second: tl.tensor, w2: tl.tensor, w4: tl.tensor, DTYPE: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    return e8m0(bits)


@triton.jit
def nvfp4_scale(
    bits: tl.tensor, second: tl.tensor, w2: tl.tensor, w4: tl.tensor, DTYPE: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    """It makes up for `tiny_pairs`, all but a factor of 128, which would not fit and is left to `column_scales`."""
    scale = widened(minifloat_pairs(bits, bits, 0, 0, 4, 3, tl.float16), tl.float16)
    return scale * (2.0**15 if DTYPE == tl.float16 else 2.0**127)


@triton.jit
def column_scales(
    codes: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, w3: tl.tensor, w4: tl.tensor, w5: tl.tensor,
    column: tl.tensor, live: tl.tensor, META: tl.constexpr,
) -> tl.tensor:
    second = tl.load(global_scale + column * 0)
    return 128 / second if META.value.DIVIDES else 128 * second


class Fp4Tiling(RowTiling):
    is_exact_in_float16, decoding_time = True, 0.22

    def padded_layout(self) -> Layout:
        return replace(self.layout, in_features=self.layout.in_features + -self.layout.in_features % 32)

    def obstacle(self) -> str | None:
        return None if self.layout.group_size in (16, 32) else "the Triton kernels read FP4 in groups of 16 or 32"

    def side_span(self, block_k: int) -> int:
        return 64


class Mxfp4Tiling(Fp4Tiling):
    functions: ClassVar = {"pairs_of": true_pairs, "scale_pointers": scale_pointers, "scale_of": mxfp4_scale}

    @classmethod
    def examples(cls) -> list[tuple[Layout, bool]]:
        return [(Mxfp4Layout(4, 2880, 2880, 32), False)]

    def sample(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, trial: Trial) -> Tensor | None:
        if name == "scales":
            return (trial.integers(*shape, below=4, dtype=torch.uint8) + 119).view(dtype)
        return super().sample(name, shape, dtype, trial)


class Nvfp4Tiling(Fp4Tiling):
    layout: Nvfp4Layout
    functions: ClassVar = {"pairs_of": tiny_pairs, "scale_pointers": scale_pointers, "scale_of": nvfp4_scale}
    column_scales = column_scales

    @classmethod
    def examples(cls) -> list[tuple[Layout, bool]]:
        return [(Nvfp4Layout(4, 4096, 4096, 16, divides=1), False)]

    def constants(self) -> dict[str, Any]:
        return {**super().constants(), "DIVIDES": self.layout.divides}

    def sample(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, trial: Trial) -> Tensor | None:
        if name == "scales":
            return trial.integers(*shape, below=127, dtype=torch.uint8).view(dtype)
        if name == "global_scale":
            return ((trial.uniform(1) + 1) * 4096).pow(-1 if not self.layout.divides else 1).view(shape)
        return super().sample(name, shape, dtype, trial)
