"""Gives a captured step our kernel for `topk`, however its routers call that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.device import GpuInfo, gpu_info
from ...kernels.triton.ops.top_k import MOST_K, MOST_WIDTH, top_k
from ..agreement import TOP_K

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _top_k(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **others: Any) -> Any:
    is_plain = largest and not others and dim in (-1, input.dim() - 1) and input.dtype in _FLOATS
    is_small = input.dim() and input.numel() and 0 < k <= min(MOST_K, input.shape[-1]) and input.shape[-1] <= MOST_WIDTH
    if is_plain and is_small and isinstance(gpu_info(input.device), GpuInfo):
        return torch.return_types.topk(top_k(input, k))
    return torch.topk(input, k, dim, largest, sorted, **others)


FUSED_FUNCTIONS: dict[Any, Callable[..., Any]] = dict.fromkeys(TOP_K, _top_k)
