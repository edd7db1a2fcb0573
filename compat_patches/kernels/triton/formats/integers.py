"""What AWQ, GPTQ and their relatives share: weight = (code - zero) * scale, with groups along the inputs."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from ..language.gluon import gl, gluon_jit
from ..language.half2 import multiply, subtract
from .scales import group_of, side_words_in_rows
from .tiles import Tile
from .tiling import HALVES, Tiling
from .values import with_bias
from .words.preloaded import PreloadedWords


@gluon_jit
def side_words(
    weight: gl.tuple, column: gl.tensor, k: gl.tensor, N: gl.tensor, K: gl.tensor, META: gl.constexpr
) -> gl.tuple:
    """A word holds two scales, and eight zero points, or two that are floats."""
    _qweight, scales, zeros = weight[:3]
    ZEROS: gl.constexpr = 8 if zeros.dtype.element_ty == gl.int32 else 2
    group = group_of(k, META.GROUP_SIZE)
    return side_words_in_rows(scales, column, group, N, 2), side_words_in_rows(zeros, column, group, N, ZEROS)


@gluon_jit
def decode(codes: gl.tensor, group: gl.tuple, START: gl.constexpr, META: gl.constexpr) -> gl.tensor:
    """For zero points that have the codes' `float_bias`."""
    scale, zero, unit = group
    return multiply(subtract(with_bias(codes, unit, 4, META.DTYPE), zero, META.DTYPE), scale, scale, META.DTYPE)


class IntegerTiling(Tiling):
    """The operands begin with the codes, the scales and the zeros."""

    is_k_major = True
    is_exact_in_float16 = True
    preloaded: ClassVar[PreloadedWords]
    zero_of: ClassVar[Any]

    def preloaded_fields(self) -> dict[str, Any]:
        return {**self.preloaded._asdict(), "zero_of": self.zero_of, "RUN": self.longest_run()}

    def values_dtype(self, tile: Tile, dtype: torch.dtype) -> torch.dtype:
        return torch.float16 if self.layout.bits == 8 else dtype

    def is_slow_to_unpack(self) -> bool:
        return self.layout.bits == 3

    def can_be_pipelined(self, dtypes: tuple[torch.dtype, ...]) -> bool:
        return self.has_common_types(dtypes) and super().can_be_pipelined(dtypes)

    def has_common_types(self, dtypes: tuple[torch.dtype, ...]) -> bool:
        """Those that the pipelined kernels and the preloaded loop read."""
        _, scales, zeros, *_ = dtypes
        has_halves = scales in HALVES and zeros in (scales, torch.int32)
        return has_halves and self.layout.bits == 4 and self.longest_run() >= 32
