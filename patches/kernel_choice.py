"""What the three kernel patches share: COMPAT_PATCHES_KERNELS, and telling the report which kernel runs."""

from __future__ import annotations

from typing import Any

import torch

from compat_patches.editor import Editor
from compat_patches.kernels import dispatch
from compat_patches.kernels.cards import Card, card_of
from compat_patches.record import NotNeeded


def take_over(editor: Editor, extension_loaded: bool = False) -> None:
    """Call before swapping a kernel in."""
    if torch.version.hip and editor.kernels == "auto":
        raise NotNeeded("our Triton kernels are for NVIDIA GPUs, and upstream's code runs on ROCm")
    dispatch.allow_triton(editor.kernels != "torch")
    if extension_loaded and editor.kernels == "auto":
        editor.remark = lambda: "a compiled extension loaded, and keeps the calls that it serves"
    else:
        editor.remark = lambda: which_kernel(editor.kernels)


def stored(layer: torch.nn.Module, name: str) -> Any:
    """`getattr`, but four times as fast for a buffer."""
    tensor = layer._buffers.get(name)
    return getattr(layer, name) if tensor is None else tensor


def which_kernel(kernels: str) -> str:
    """What runs here, and why, given the value of COMPAT_PATCHES_KERNELS."""
    if kernels == "torch":
        return "plain torch runs, because COMPAT_PATCHES_KERNELS asks for it"
    card = card_of(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"))
    if not isinstance(card, Card):
        return f"plain torch runs, because {card}"
    if not card.unpacks_in_registers:
        return "our Triton kernels run in their slower form; the fast one needs Triton 3.5 and Ampere or later"
    return "our Triton kernels run"
