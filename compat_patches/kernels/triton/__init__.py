"""The Triton back end. This file says when it can run, and imports Triton only then."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from ..device import GpuInfo, gpu_info
from ..interface import LinearKernel, WeightSpec
from .tiles import tiling_of

if TYPE_CHECKING:
    from .moe import Kinds, MoeKernel

NOT_WANTED = "COMPAT_PATCHES_KERNELS asks for it"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def obstacle(spec: WeightSpec, dtype: torch.dtype, preference: str) -> str | None:
    gpu = NOT_WANTED if preference == "torch" else gpu_info(spec.device)
    if not isinstance(gpu, GpuInfo):
        return gpu
    for needed in (dtype, spec.dtypes[1]):  # of the input and of the scales
        if needed not in _FLOATS or (needed is torch.bfloat16 and gpu.capability < (8, 0)):
            return f"the Triton kernels do not compute in {needed} on this GPU"
    return tiling_of(spec.layout).obstacle()


def linear_kernel(spec: WeightSpec, dtype: torch.dtype) -> LinearKernel:
    from .linear import PaddedKernel, TritonKernel
    from .sorted_rows import SortedKernel

    if spec.layout.reorders:
        return SortedKernel(spec, dtype, linear_kernel(spec._replace(layout=spec.layout.original()), dtype))
    padded = tiling_of(spec.layout).padded_layout()
    if padded == spec.layout:
        return TritonKernel(spec, dtype)
    return PaddedKernel(padded, TritonKernel(spec._replace(layout=padded), dtype))


@functools.cache
def moe_kernel(gate_up: Kinds, down: Kinds, experts: int, dtype: torch.dtype) -> MoeKernel:
    from .moe import MoeKernel

    return MoeKernel(gate_up, down, experts, dtype)
