"""Tells ordinary calls from those that torch.compile, torch.fx, torch.jit or a CUDA graph is recording."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# torch.compiler gained it in torch 2.3.
is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
is_jit_tracing: Callable[[], object] = torch._C._get_tracing_state


def is_eager(value: Any) -> bool:
    """Whether Python may branch on this value's shape or device without breaking or fixing a trace."""
    return isinstance(value, torch.Tensor) and not is_compiling() and not is_jit_tracing()


def is_transformed() -> bool:
    """Whether new tensors may be wrapped, fake or recorded, and so must not be kept."""
    in_torch = torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack()
    return bool(is_compiling() or is_jit_tracing() or in_torch)


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor would go into a CUDA graph."""
    if not tensor.is_cuda:
        return False
    with torch.cuda.device(tensor.device):
        return torch.cuda.is_current_stream_capturing()
