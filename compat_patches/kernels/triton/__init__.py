"""The Triton back end. This file says when it can run, and imports Triton only then."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from ..device import GpuInfo, gpu_info
from ..interface import LinearKernel, Unavailable, WeightSpec
from .matmul.tiles import tiling_of
from .runtime import failures

if TYPE_CHECKING:
    from .moe import Kinds, MoeKernel

NOT_WANTED = "COMPAT_PATCHES_KERNELS asks for it"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_failures: dict[tuple[WeightSpec, torch.dtype], str] = {}


def obstacle(spec: WeightSpec, dtype: torch.dtype, preference: str) -> str | None:
    gpu = NOT_WANTED if preference == "torch" else gpu_info(spec.device)
    if not isinstance(gpu, GpuInfo):
        return gpu
    for needed in (dtype, spec.dtypes[1]):  # of the input and of the scales
        if needed not in _FLOATS or (needed is torch.bfloat16 and not gpu.converts_bfloat16):
            return f"this release of Triton does not compute in {needed} on this GPU"
    return _failures.get((spec, dtype)) or tiling_of(spec.layout).obstacle()


def linear_kernel(spec: WeightSpec, dtype: torch.dtype) -> LinearKernel:
    try:
        with failures.building(spec.device):
            return _linear_kernel(spec, dtype)
    except Unavailable as reason:
        _failures[spec, dtype] = str(reason)
        raise


def _linear_kernel(spec: WeightSpec, dtype: torch.dtype) -> LinearKernel:
    from .matmul.linear import PaddedKernel, TritonKernel
    from .matmul.sorted_rows import SortedKernel

    if spec.layout.reorders:
        return SortedKernel(spec, dtype, linear_kernel(spec._replace(layout=spec.layout.original()), dtype))
    padded = tiling_of(spec.layout).padded_layout()
    if padded == spec.layout:
        return TritonKernel(spec, dtype)
    return PaddedKernel(padded, TritonKernel(spec._replace(layout=padded), dtype))


@functools.cache
def moe_kernel(gate_up: Kinds, down: Kinds, experts: int, dtype: torch.dtype) -> MoeKernel | str:
    """The kernel, or why it cannot be built."""
    gpu, specs = gpu_info(down[0][0].device), [parts[0] for parts in (*gate_up, *down)]
    assert isinstance(gpu, GpuInfo), gpu
    is_irregular = any(spec.act_order or not tiling_of(spec.layout).usable_tiles(False, gpu, dtype) for spec in specs)
    if is_irregular and not gpu.has_tensor_cores(dtype):
        return "without tensor cores, the grouped kernel takes no act-order and no group of fewer than 32 inputs"
    try:
        with failures.building(specs[0].device):
            from .moe import MoeKernel

            return MoeKernel(gate_up, down, experts, dtype)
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
