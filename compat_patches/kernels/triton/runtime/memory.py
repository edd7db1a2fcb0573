"""What the kernels ask of a tensor's place in memory."""

from __future__ import annotations

import torch
from torch import Tensor


def is_readable(tensor: Tensor) -> bool:
    """Whether a kernel can read the tensor where it is."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def readable(tensor: Tensor) -> Tensor:
    return tensor if is_readable(tensor) else tensor.clone(memory_format=torch.contiguous_format)
