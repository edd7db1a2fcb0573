"""Adds unmerged LoRA adapters to their layers' outputs, for a few rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...formats.bit_fields import ceil_div
from ..device import GpuInfo
from .constexprs import launch_options, power_of_two
from .jit.low_rank import expand_kernel, shrink_kernel
from .launcher import device_for, kernel_variant
from .memory import is_readable, readable

_T = TypeVar("_T")
_MOST_ROWS_TIMES_RANK = 1024  # each row reads the adapters again, so beyond this cuBLAS is faster


class Adapter(NamedTuple):
    """Adds scale * x @ a.T @ b.T to the columns of an output from `first_column` on."""

    a: Tensor
    b: Tensor
    scale: float
    first_column: int = 0


def can_add(adapters: Sequence[Adapter], rows: int) -> bool:
    """Whether one call of `add_adapters` takes them all."""
    kinds = {(each.a.shape, each.a.dtype, each.b.dtype, each.scale) for each in adapters}
    rank, k = adapters[0].a.shape
    are_aligned = k % 8 == 0 and all(len(b) % 8 == 0 and is_readable(a) and is_readable(b) for a, b, *_ in adapters)
    return len(kinds) == 1 and len(adapters) <= 3 and are_aligned and rows * rank <= _MOST_ROWS_TIMES_RANK


def add_adapters(x: Tensor, out: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    """`out` is the layers' outputs for x, side by side. It is changed in place and returned."""
    a, b, (scale, *_), first_columns = zip(*adapters)
    (rank, k), widths, device = a[0].shape, list(map(len, b)), device_for(x.device)
    x, out, rows = readable(x), readable(out), x.numel() // k
    h = x.new_empty(rows, len(adapters), rank, dtype=torch.float32)

    tensors = (x, h, *_three(a))
    shrink = kernel_variant(shrink_kernel, tensors, shrink_constexprs(k, rank, device.gpu))
    device.launch(shrink, (rank, len(adapters), rows), tensors, ())

    tensors, constants = (h, out, *_three(b)), expand_constexprs(rank, scale, device.gpu)
    grid = (ceil_div(max(widths), constants["BLOCK_N"]), len(adapters), rows)
    numbers = (*_three(first_columns), *_three(widths), out.shape[-1])
    device.launch(kernel_variant(expand_kernel, tensors, constants), grid, tensors, numbers)
    return out


def shrink_constexprs(k: int, rank: int, gpu: GpuInfo) -> dict[str, Any]:
    return {"K": k, "RANK": rank, "BLOCK_K": min(power_of_two(k), 4096), **launch_options(16, gpu.has_pdl)}


def expand_constexprs(rank: int, scale: float, gpu: GpuInfo) -> dict[str, Any]:
    block_r = power_of_two(rank)
    blocks = {"BLOCK_N": max(2048 // block_r, 8), "BLOCK_R": block_r}
    return {"RANK": rank, "SCALE": float(scale), **blocks, **launch_options(4, gpu.has_pdl)}


def _three(parts: Sequence[_T]) -> list[_T]:
    """The kernels always take three. Those beyond the grid are not read."""
    return [*parts, parts[0], parts[0]][:3]
