"""FP8 and int8. Scales that change along the inputs multiply each run, and the others each column's sums."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats import Fp8Layout, Int8Layout, Layout
from ....formats.eight_bit import EightBitLayout
from ..language.half2 import mask_and_set, pick_bytes, subtract, widened
from ..language.tile_ops import quotient
from ..runtime.trial import Trial
from .minifloats import e8m0, minifloat_pairs, times_power_of_two
from .rows import RowTiling


@triton.jit
def fp8_pair(low: tl.tensor, high: tl.tensor, PAIR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """256 times too small, as float16 reads E4M3's bits. The scale makes up for it."""
    pairs = minifloat_pairs(low, high, 2 * PAIR, 2 * PAIR + 1, 4, 3, DTYPE)
    return pairs if DTYPE == tl.float16 else times_power_of_two(pairs, 112, DTYPE)


@triton.jit
def fp8_pairs(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    p0, p1 = fp8_pair(low, high, 0, DTYPE), fp8_pair(low, high, 1, DTYPE)
    return p0, p1, fp8_pair(low, high, 2, DTYPE), fp8_pair(low, high, 3, DTYPE)


@triton.jit
def int8_pair(low: tl.tensor, high: tl.tensor, PAIR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The low seven bits less the top one, each set into a float as in `float_bias`. bfloat16 has no room for eight."""
    BIAS: tl.constexpr = 0x64006400 if DTYPE == tl.float16 else 0x43004300
    codes = pick_bytes(low, high, 0x1100 + PAIR * 0x2222)
    return subtract(mask_and_set(codes, 0x007F007F, BIAS), mask_and_set(codes, 0x00800080, BIAS), DTYPE)


@triton.jit
def int8_pairs(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    p0, p1 = int8_pair(low, high, 0, DTYPE), int8_pair(low, high, 1, DTYPE)
    return p0, p1, int8_pair(low, high, 2, DTYPE), int8_pair(low, high, 3, DTYPE)


@triton.jit
def block_of(column: tl.tensor, META: tl.constexpr) -> tl.tensor:
    return column * 0 if META.value.BLOCK_ROWS == 0 else column // META.value.BLOCK_ROWS


@triton.jit
def scale_pointers(
    scales: tl.tensor, w3: tl.tensor, column: tl.tensor, k: tl.tensor, K: tl.tensor, META: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if META.value.SCALES_RUNS:
        GROUP_SIZE: tl.constexpr = META.value.GROUP_SIZE
        place = block_of(column, META) * ((K + GROUP_SIZE - 1) // GROUP_SIZE) + quotient(k, GROUP_SIZE)
    else:
        place = (column + k) * 0
    return scales + place, scales + place


@triton.jit
def scale_of(
    bits: tl.tensor, second: tl.tensor, w2: tl.tensor, w4: tl.tensor, DTYPE: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    if not META.value.SCALES_RUNS:
        scale = (bits * 0 + 1).to(tl.float32)
    elif META.value.SCALE_BITS == 32:
        scale = bits.to(tl.float32, bitcast=True) * META.value.FACTOR
    elif META.value.SCALE_BITS == 16:
        scale = widened(bits, META.value.SCALE_DTYPE) * META.value.FACTOR
    else:
        scale = e8m0(bits) * META.value.FACTOR
    return scale


@triton.jit
def column_scales(
    codes: tl.tensor, scales: tl.tensor, w2: tl.tensor, w3: tl.tensor, w4: tl.tensor, w5: tl.tensor, column: tl.tensor,
    live: tl.tensor, META: tl.constexpr,
) -> tl.tensor:
    stored = tl.load(scales + block_of(column, META), mask=live, other=0)
    return (e8m0(stored.to(tl.int32)) if META.value.SCALE_BITS == 8 else stored.to(tl.float32)) * META.value.FACTOR


class EightBitTiling(RowTiling):
    layout: EightBitLayout
    factor: ClassVar[int] = 1  # by which `pairs_of` falls short
    decoding_time = 0.1

    def __init__(self, layout: EightBitLayout, act_order: bool) -> None:
        super().__init__(layout, act_order)
        self.scales_runs = layout.groups > 1
        self.column_scales = None if self.scales_runs else column_scales

    def constants(self) -> dict[str, Any]:
        own = {"BLOCK_ROWS": self.layout.block_rows, "FACTOR": self.factor / self.layout.divisor}
        return {**super().constants(), **own, "scale_pointers": scale_pointers, "scale_of": scale_of}

    def sample(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, trial: Trial) -> Tensor | None:
        if name == "scales" and dtype.itemsize == 1:
            return (trial.integers(*shape, below=3, dtype=torch.uint8) + 115).view(dtype)
        return super().sample(name, shape, dtype, trial)


class Fp8Tiling(EightBitTiling):
    functions: ClassVar = {"pairs_of": fp8_pairs}
    is_exact_in_float16, factor = True, 256

    @classmethod
    def examples(cls) -> list[tuple[Layout, bool]]:
        return [(Fp8Layout(8, 4096, 4096, 128, 128), False)]


class Int8Tiling(EightBitTiling):
    functions: ClassVar = {"pairs_of": int8_pairs}
    is_exact_in_float16 = True

    @classmethod
    def examples(cls) -> list[tuple[Layout, bool]]:
        return [(Int8Layout(8, 4096, 4096, 4096, 1), False)]
