"""What the patches that swap in our kernels share."""

from __future__ import annotations

from typing import Any

import torch

from compat_patches.editor import Editor
from compat_patches.kernels import describe_back_end
from compat_patches.record import NotNeeded


def offer_kernels(editor: Editor, extension_loaded: bool = False) -> None:
    """Call before swapping a kernel in. It declines on ROCm, and tells the report what will run."""
    if torch.version.hip and editor.kernels == "auto":
        raise NotNeeded("our Triton kernels are for NVIDIA GPUs, and upstream's code runs on ROCm")
    if extension_loaded and editor.kernels == "auto":
        editor.remark = lambda: "a compiled extension loaded, and keeps the calls that it can run"
    else:
        editor.remark = lambda: describe_back_end(editor.kernels)


def get_buffer(layer: torch.nn.Module, name: str) -> Any:
    """`getattr`, but four times as fast for a buffer."""
    tensor = layer._buffers.get(name)
    return getattr(layer, name) if tensor is None else tensor
