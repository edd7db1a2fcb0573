"""Matrix products straight from packed weights, by whichever back end suits them. Knows no upstream library."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from . import cpu, reference, triton
from .interface import BackEnd, LinearKernel, Unavailable, WeightSpec
from .status import describe_back_end

__all__ = ["Choice", "LinearKernel", "WeightSpec", "choose_kernel", "describe_back_end"]

_BACK_ENDS: tuple[BackEnd, ...] = (cpu, triton, reference)  # the fastest first. The last one takes anything


class Choice(NamedTuple):
    kernel: LinearKernel
    declined: str  # why a faster back end does not run; empty if there is none


@functools.cache
def choose_kernel(spec: WeightSpec, dtype: torch.dtype, preference: str) -> Choice:
    """For inputs of this dtype. `preference` is the value of COMPAT_PATCHES_KERNELS."""
    reasons: list[str] = []
    for back_end in _BACK_ENDS:
        try:
            if (obstacle := back_end.obstacle(spec, dtype, preference)) is None:
                return Choice(back_end.linear_kernel(spec, dtype), "; ".join(filter(None, reasons)))
        except Unavailable as reason:
            obstacle = str(reason)
        reasons.append(obstacle)
    raise AssertionError(reasons)
