"""The Triton back end. This file says when it can run, and imports Triton only then."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from ..device import GpuInfo, gpu_info
from ..interface import LinearKernel, Unavailable, WeightSpec
from .runtime import failures

if TYPE_CHECKING:
    from .moe import Kinds, MoeKernel

NOT_WANTED = "COMPAT_PATCHES_KERNELS asks for it"
_failures: dict[tuple[WeightSpec, torch.dtype], str] = {}


def obstacle(spec: WeightSpec, dtype: torch.dtype, preference: str) -> str | None:
    gpu = NOT_WANTED if preference == "torch" else gpu_info(spec.device)
    if not isinstance(gpu, GpuInfo):
        return gpu
    return _failures.get((spec, dtype)) or _obstacle_in_weight(spec, dtype, gpu)


@functools.cache
def _obstacle_in_weight(spec: WeightSpec, dtype: torch.dtype, gpu: GpuInfo) -> str | None:
    for needed in (dtype, *spec.dtypes):
        if needed is torch.float64 or (needed is torch.bfloat16 and not gpu.converts_bfloat16):
            return f"this release of Triton does not compute in {needed} on this GPU"
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"the Triton kernels take no input of {dtype}"
    try:
        with failures.building(spec.device):
            from .formats import has_tiling, tiling_of
    except Unavailable as reason:
        return str(reason)
    if not has_tiling(spec.layout):
        return f"the Triton kernels do not read the format {spec.layout.name}"
    tiling = tiling_of(spec.layout)
    if dtype is torch.float32 and not tiling.is_exact_in_float16:
        return f"the Triton kernels would round the weights of the format {spec.layout.name} to 16 bits"
    return tiling.obstacle()


def linear_kernel(spec: WeightSpec, dtype: torch.dtype) -> LinearKernel:
    try:
        with failures.building(spec.device):
            return _linear_kernel(spec, dtype)
    except Unavailable as reason:
        _failures[spec, dtype] = str(reason)
        raise


def _linear_kernel(spec: WeightSpec, dtype: torch.dtype) -> LinearKernel:
    from .formats import tiling_of
    from .matmul.linear import PaddedKernel, TritonKernel
    from .matmul.sorted_rows import SortedKernel

    if spec.layout.reorders:
        return SortedKernel(spec, dtype, linear_kernel(spec._replace(layout=spec.layout.original()), dtype))
    padded = tiling_of(spec.layout).padded_layout()
    if padded == spec.layout:
        return TritonKernel(spec, dtype)
    return PaddedKernel(padded, TritonKernel(spec._replace(layout=padded), dtype))


def moe_kernel(gate_up: Kinds, down: Kinds, experts: int, dtype: torch.dtype) -> MoeKernel | str:
    """The kernel, or why it cannot run."""
    try:
        return _moe_kernel(gate_up, down, experts, dtype)
    except failures.Unchecked as reason:
        return str(reason)


@functools.cache
def _moe_kernel(gate_up: Kinds, down: Kinds, experts: int, dtype: torch.dtype) -> MoeKernel | str:
    try:
        with failures.building(down[0][0].device):
            from .moe import MoeKernel

            return MoeKernel(gate_up, down, experts, dtype)
    except failures.Unchecked:
        raise  # so that it is not remembered
    except Unavailable as reason:
        return str(reason)


@functools.cache
def build_failure(device: torch.device) -> str:
    """Why no kernel can be built, if so. A report comes before any model has run, so this tries a small one."""
    try:
        with failures.building(device):
            from .ops.activation import gated_activation
            from .runtime.launcher import device_for

            kernel = gated_activation("silu", 8, torch.float16, device).kernel
            device_for(device).build([kernel])
    except Unavailable as reason:
        return str(reason)
    return "" if kernel.is_built else str(kernel.failure)
