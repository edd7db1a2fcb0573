"""GPTQ's codes with zero points that are floats, laid out as the scales are."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats import FloatZerosLayout, Layout
from ...device import GpuInfo
from ..language.gluon import gl, gluon_jit
from ..language.half2 import multiply, subtract
from ..runtime.trial import Trial
from .gptq import StreamTiling, groups_from
from .integers import side_words
from .scales import float_pairs, load_scales
from .tiles import Tile
from .tiling import GluonDecoding
from .values import FRACTION, float_bias, subtract_and_shrink, subtract_fractions, with_bias
from .words.along_k import NIBBLES_ALONG_K, pairs_along_k, unit_along_k
from .words.preloaded import four_floats


@triton.jit
def unpack(
    qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, g_idx: tl.tensor, w4: tl.tensor, w5: tl.tensor,
    tile: tl.tensor, start: tl.tensor, N: tl.tensor, K: tl.tensor, groups: tl.tensor, period: tl.tensor,
    META: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    codes, unit = pairs_along_k(qweight, tile, start, N, K, META)
    group, live = groups_from(g_idx, start, K, groups, META)
    zero = load_scales(zeros, group, live, tile, N, META)
    scale = load_scales(scales, group, live, tile, N, META)
    if META.value.SCALES_SUMS and (META.value.BITS == 4 and META.value.DTYPE == tl.float16):
        centred, scale = subtract_and_shrink(codes, zero), scale.to(tl.float32) * (1 / FRACTION)
    else:
        centred = subtract_fractions(codes, zero, unit, META.value.BITS, META.value.DTYPE)
    return centred, scale


@triton.jit
def zero_points(
    zeros: tl.tensor, group: tl.tensor, column: tl.tensor, live: tl.tensor, N: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    return tl.load(zeros + group * N + column, mask=live)


@gluon_jit
def read_group(words: gl.tuple, tile: gl.tuple, column: gl.tensor, k: gl.tensor, META: gl.constexpr) -> gl.tuple:
    scale_words, zero_words = words
    _qweight, scales = tile.weight[:2]
    zero = float_pairs(zero_words, column, scales.dtype.element_ty, META.DTYPE)
    return float_pairs(scale_words, column, scales.dtype.element_ty, META.DTYPE), zero


@gluon_jit
def decode(codes: gl.tensor, group: gl.tuple, START: gl.constexpr, META: gl.constexpr) -> gl.tensor:
    """As `subtract_fractions`."""
    scale, zero = group
    unit = unit_along_k(META)
    codes = subtract(with_bias(codes, unit, 4, META.DTYPE), float_bias(unit, META.DTYPE), META.DTYPE)
    return multiply(subtract(codes, zero, META.DTYPE), scale, scale, META.DTYPE)


@triton.jit
def zero_of(bits: tl.tensor, column: tl.tensor, zeros: tl.tensor, META: tl.constexpr) -> tl.tensor:
    return four_floats(bits, zeros)


class FloatZerosTiling(StreamTiling):
    unpack, zero_of = unpack, zero_of
    pipelined = GluonDecoding(NIBBLES_ALONG_K, 2, side_words, read_group, decode)
    is_exact_in_float16 = False

    @classmethod
    def examples(cls) -> list[tuple[Layout, bool]]:
        return [(FloatZerosLayout(4, 4096, 4096, 64), False)]

    def constants(self) -> dict[str, Any]:
        return {**super().constants(), "zero_points": zero_points}

    def sample(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, trial: Trial) -> Tensor | None:
        if name == "zeros":
            return (trial.uniform(*shape) * (1 << self.layout.bits)).to(dtype)
        return super().sample(name, shape, dtype, trial)

    def register_tiles(self, gpu: GpuInfo) -> tuple[Tile, ...]:
        # ptxas would make do with far fewer registers, and have fewer loads in flight.
        tiles = super().register_tiles(gpu)
        return tuple(tile._replace(registers=200) if tile.block_m <= 16 and tile.regroups else tile for tile in tiles)
