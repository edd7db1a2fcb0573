"""Where a block is while it is quantized, and where the model is afterwards."""

from __future__ import annotations

import ctypes
import importlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .blocks import Blocks


@contextmanager
def on_best_device(block: nn.Module) -> Iterator[torch.device]:
    """A block from the CPU or the disk visits the GPU alone, so the dense model need not fit there."""
    unhook(block)
    home = next(block.parameters()).device
    device = torch.device("cuda", 0) if home.type == "cpu" and torch.cuda.is_available() else home
    block.to(device)
    yield device
    block.to(home)


@contextmanager
def working_dtype(block: nn.Module, device: torch.device) -> Iterator[torch.dtype | None]:
    """Most CPUs multiply 16-bit floats several times as slowly as float32. None means the block's own dtype."""
    if device.type != "cpu":
        yield None
        return
    originals = {parameter: parameter.data for parameter in block.parameters() if parameter.is_floating_point()}
    for parameter in originals:
        parameter.data = parameter.data.float()
    yield torch.float32
    for parameter, original in originals.items():
        parameter.data = original


@contextmanager
def undispatched(model: Any, blocks: Blocks) -> Iterator[None]:
    """Takes accelerate's hooks off, and makes them anew for the tensors that the model has afterwards.

    What was on disk stays in memory.
    """
    was_dispatched = unhook(model)
    yield
    if not was_dispatched:
        return
    model.tie_weights()
    places: dict[str, Any] = {}
    for name, device in model.hf_device_map.items():
        if name.startswith(f"{blocks.path}."):  # a block is no longer split
            name = ".".join(name.split(".")[: blocks.path.count(".") + 2])
        places.setdefault(name, "cpu" if device == "disk" else device)
    dispatch_model = importlib.import_module("accelerate").dispatch_model
    dispatch_model(model, places, offload_buffers=True, skip_keys=model._skip_keys_device_placement)


def return_freed_memory() -> None:
    """glibc keeps the holes between the packed tensors, and they would add up to more than the dense model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def unhook(root: nn.Module) -> bool:
    """Brings what accelerate has offloaded to the CPU. Returns whether there were any of its hooks."""
    hooked: list[Any] = [module for module in root.modules() if hasattr(module, "_hf_hook")]
    for module in hooked:
        for part in getattr(module._hf_hook, "hooks", [module._hf_hook]):
            if getattr(part, "offload", False):  # a hook that is removed puts its tensors where this says
                part.original_devices = dict.fromkeys(part.original_devices, torch.device("cpu"))
    if hooked:
        importlib.import_module("accelerate.hooks").remove_hook_from_module(root, recurse=True)
    for module in hooked:
        # accelerate leaves the bound method there. That cycle would keep a dense layer long after it is replaced.
        if getattr(module.forward, "__func__", None) is type(module).forward:
            vars(module).pop("forward", None)
    return bool(hooked)
