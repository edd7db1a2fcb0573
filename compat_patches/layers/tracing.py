"""Tells ordinary calls from those that torch.compile, torch.fx, torch.jit or a CUDA graph is recording."""

from __future__ import annotations

from typing import Any

import torch

from ..torch_internals import count_dispatch_modes, is_compiling, is_in_functorch, is_jit_tracing

__all__ = ["is_capturing", "is_compiling", "is_eager", "is_jit_tracing", "is_transformed"]


def is_eager(value: Any) -> bool:
    """Whether Python may branch on this value's shape or device without breaking or fixing a trace."""
    return isinstance(value, torch.Tensor) and not is_compiling() and not is_jit_tracing()


def is_transformed() -> bool:
    """Whether new tensors may be wrapped, fake or recorded, and so must not be kept."""
    in_torch = is_in_functorch() or count_dispatch_modes()
    return bool(is_compiling() or is_jit_tracing() or in_torch)


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor would go into a CUDA graph."""
    if not tensor.is_cuda:
        return False
    with torch.cuda.device(tensor.device):
        return torch.cuda.is_current_stream_capturing()
