"""The CPU back end: two of torch's own operators, each for 4-bit codes that are held in its layout.

int4.py is the faster, but computes in bfloat16, so it is for bfloat16 models alone. bags.py computes in float32.
"""

from __future__ import annotations

import functools
import math

import torch

from ...formats import CPU_LAYOUTS, AffineLayout, GptqLayout, Layout, PackedWeight
from ...formats.cpu_layouts import CpuBlocks, CpuLayout, CpuRows, outputs_per_block
from ..interface import LinearKernel, WeightSpec
from .bags import BagKernel
from .groups import group_size
from .int4 import Int4Kernel

_SMALLEST_GROUP = 32
_LARGEST_LEFT_ALONE = 1 << 16  # weights. Such a layer takes next to no time in any layout


def obstacle(spec: WeightSpec, dtype: torch.dtype, preference: str) -> str | None:
    """Returns '' (skip silently) unless the weight has one of the CPU's layouts."""
    if not isinstance(spec.layout, CpuLayout) or spec.device.type != "cpu" or preference == "torch":
        return ""
    if dtype is torch.float64 or (isinstance(spec.layout, CpuBlocks) and dtype is not torch.bfloat16):
        return f"torch's 4-bit operator would round a {dtype} input"
    return None


def linear_kernel(spec: WeightSpec, dtype: torch.dtype) -> LinearKernel:
    return Int4Kernel(dtype) if isinstance(spec.layout, CpuBlocks) else BagKernel(dtype)


@functools.cache
def layout_for(layout: Layout, dtype: torch.dtype) -> CpuLayout | None:
    """The one in which a model of this dtype should hold such a weight, if any."""
    if layout.bits != 4 or math.prod(layout.shape) <= _LARGEST_LEFT_ALONE or dtype is torch.float64:
        return None
    for kind in (CpuBlocks, CpuRows) if dtype is torch.bfloat16 else (CpuRows,):
        mixed = CPU_LAYOUTS.get((kind, type(layout)))
        if mixed and group_size(layout) >= _SMALLEST_GROUP and has_operator(kind):
            chosen = mixed(*layout.arguments())
            if not layout.out_features % chosen.size_multiples()[1]:
                return chosen
    return None


@functools.cache
def has_operator(kind: type[CpuLayout] = CpuRows) -> bool:
    """torch promises neither the operators nor their layouts. So this tries a product that bfloat16 holds exactly."""
    if not outputs_per_block():
        return False
    original: AffineLayout = GptqLayout(4, 64, 128, 32, 0)
    codes = (torch.arange(64 * 128, device="cpu") ** 2 // 7 % 251 % 16).view(original.shape)
    weight = original.pack(codes, 2.0 ** codes[2:4], codes[:2])
    layout = CPU_LAYOUTS[kind, GptqLayout](*original.arguments())
    held = PackedWeight(layout, {**weight.tensors, "qweight": layout.reorder(weight.codes, None)})
    x = torch.eye(64, dtype=torch.bfloat16, device="cpu")
    kernel = linear_kernel(WeightSpec.of(held), x.dtype)
    try:
        products = [kernel.matmul(rows, held) for rows in (*x.split(4), x)]
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.equal(torch.cat(products), weight.dequantize(x.dtype).repeat(2, 1))
