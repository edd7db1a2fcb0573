"""The compile-time options that kernels of all kinds share."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...device import GpuInfo

ELEMENTWISE_BLOCK_N = 512


def for_elementwise(width: int, gpu: GpuInfo, **own: Any) -> dict[str, Any]:
    """For a kernel whose programs each take a stretch of one row."""
    return {"N_ALIGN": math.gcd(width, 8), "BLOCK_N": ELEMENTWISE_BLOCK_N, **own, **launch_options(2, gpu.has_pdl)}


def launch_options(warps: int, use_pdl: bool, stages: int = 1) -> dict[str, Any]:
    options = {"USE_PDL": use_pdl, "num_warps": warps, "num_stages": stages}
    return {**options, "launch_pdl": True} if use_pdl else options


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def half_dtypes(gpu: GpuInfo) -> tuple[torch.dtype, ...]:
    """The 16-bit floats in which Triton computes on this GPU."""
    return (torch.float16, torch.bfloat16) if gpu.converts_bfloat16 else (torch.float16,)
