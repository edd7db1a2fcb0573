"""What the patches that swap in our kernels share."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from compat_patches.editor import Editor
from compat_patches.kernels import describe_back_end, triton
from compat_patches.kernels.device import GpuInfo, gpu_info
from compat_patches.record import NotNeeded

back_end_is_named = ContextVar("back_end_is_named", default=False)  # by the caller of the load that is running


def offer_kernels(editor: Editor) -> None:
    """Call before swapping a kernel in. It declines where upstream's are to run, and tells the report what will."""
    if editor.kernels == "upstream":
        raise NotNeeded("COMPAT_PATCHES_KERNELS asks for the libraries' own kernels")
    if torch.version.hip and editor.kernels == "auto":
        raise NotNeeded("our Triton kernels are for NVIDIA GPUs, and upstream's code runs on ROCm")
    editor.remark = lambda: describe_back_end(editor.kernels)


def has_fast_kernels(device: torch.device) -> bool:
    """For an accelerator."""
    return isinstance(gpu_info(device), GpuInfo) and not triton.build_failure(device)


def left_to_extension(editor: Editor, is_loaded: bool) -> Callable[[torch.Tensor], bool]:
    """Tells by a layer's codes whether a compiled extension keeps it: if it was asked for, or we would be slower."""
    may_keep = is_loaded and editor.kernels == "auto"
    return lambda codes: may_keep and codes.is_cuda and (back_end_is_named.get() or not has_fast_kernels(codes.device))


def get_buffer(layer: torch.nn.Module, name: str) -> Any:
    """`getattr`, but four times as fast for a buffer."""
    tensor = layer._buffers.get(name)
    return getattr(layer, name) if tensor is None else tensor
