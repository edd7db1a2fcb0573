"""What AWQ, GPTQ and their relatives share: weight = (code - zero) * scale, with groups along the inputs."""

from __future__ import annotations

import torch

from ..language.gluon import gl, gluon_jit
from ..language.half2 import multiply, subtract
from .scales import side_words_in_rows
from .tiling import Tiling
from .values import with_bias

_HALVES = (torch.float16, torch.bfloat16)


@gluon_jit
def side_words(weight: gl.tuple, column: gl.tensor, N: gl.tensor, K: gl.tensor, META: gl.constexpr) -> gl.tuple:
    """A word holds two scales, and eight zero points, or two that are floats."""
    _qweight, scales, zeros = weight[:3]
    ZEROS: gl.constexpr = 8 if zeros.dtype.element_ty == gl.int32 else 2
    return side_words_in_rows(scales, column, N, 2), side_words_in_rows(zeros, column, N, ZEROS)


@gluon_jit
def decode(codes: gl.tensor, group: gl.tuple, META: gl.constexpr) -> gl.tensor:
    """For zero points that have the codes' `float_bias`."""
    scale, zero, unit = group
    return multiply(subtract(with_bias(codes, unit, 4, META.DTYPE), zero, META.DTYPE), scale, scale, META.DTYPE)


class IntegerTiling(Tiling):
    """The operands begin with the codes, the scales and the zeros."""

    is_k_major = True
    is_exact_in_float16 = True

    def needs_float16(self) -> bool:
        return self.layout.bits == 8

    def is_slow_to_unpack(self) -> bool:
        return self.layout.bits == 3

    def can_be_pipelined(self, dtypes: tuple[torch.dtype, ...]) -> bool:
        _, scales, zeros, *_ = dtypes
        has_halves = scales in _HALVES and zeros in (scales, torch.int32)
        return has_halves and self.layout.bits == 4 and self.longest_run() >= 32 and super().can_be_pipelined(dtypes)
