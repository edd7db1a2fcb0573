"""The largest values of short rows, in one launch. torch's general kernels take 9 us for a router's 128."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..device import GpuInfo
from .constexprs import launch_options, power_of_two
from .jit.top_k import top_k_kernel
from .launcher import device_for, kernel_variant
from .memory import readable

MOST_WIDTH, MOST_K = 1024, 32


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `x.topk(k)`."""
    (*rows, width), device = x.shape, device_for(x.device)
    tensors = (readable(x), x.new_empty((*rows, k)), x.new_empty((*rows, k), dtype=torch.int64))
    kernel = kernel_variant(top_k_kernel, tensors, top_k_constexprs(width, k, device.gpu))
    device.launch(kernel, (x.numel() // width, 1, 1), tensors, ())
    return tensors[1:]


def top_k_constexprs(width: int, k: int, gpu: GpuInfo) -> dict[str, Any]:
    """One warp finds a maximum without shared memory."""
    return {"N": width, "K": k, "BLOCK_N": power_of_two(width), **launch_options(1, gpu.has_pdl)}
