"""Where a block is while it is quantized, and where the model is afterwards."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_module
from torch import nn

from .blocks import Blocks


@contextmanager
def on_best_device(block: nn.Module) -> Iterator[torch.device]:
    """A block from the CPU or the disk visits the GPU alone, so the dense model need not fit there."""
    _unhook(block)
    home = next(block.parameters()).device
    device = torch.device("cuda", 0) if home.type == "cpu" and torch.cuda.is_available() else home
    block.to(device)
    yield device
    block.to(home)


@contextmanager
def undispatched(model: Any, blocks: Blocks) -> Iterator[None]:
    """Takes accelerate's hooks off, and makes them anew for the tensors that the model has afterwards.

    What was on disk stays in memory.
    """
    was_dispatched = any(hasattr(module, "_hf_hook") for module in model.modules())
    _unhook(model)
    yield
    if not was_dispatched:
        return
    model.tie_weights()
    places: dict[str, Any] = {}
    for name, device in model.hf_device_map.items():
        if name.startswith(f"{blocks.path}."):  # a block is no longer split
            name = ".".join(name.split(".")[: blocks.path.count(".") + 2])
        places.setdefault(name, "cpu" if device == "disk" else device)
    dispatch_model(model, places, offload_buffers=True, skip_keys=model._skip_keys_device_placement)


def _unhook(root: nn.Module) -> None:
    for module in root.modules():
        hook: Any = getattr(module, "_hf_hook", None)
        for part in getattr(hook, "hooks", [hook]):
            if getattr(part, "offload", False):  # a hook that is removed puts its tensors where this says
                part.original_devices = dict.fromkeys(part.original_devices, torch.device("cpu"))
    remove_hook_from_module(root, recurse=True)
