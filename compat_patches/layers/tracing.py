"""Tells real tensors from those that torch.compile and torch.fx trace with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# torch.compiler gained it in torch 2.3.
is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def is_eager(value: Any) -> bool:
    """Whether Python may branch on this value's shape or device without breaking or fixing a trace."""
    return isinstance(value, torch.Tensor) and not is_compiling() and not torch._C._get_tracing_state()
