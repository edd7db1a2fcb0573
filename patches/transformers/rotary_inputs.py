"""Brings a rotary embedding's tables and arguments to the device of its activations."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from compat_patches.editor import Function
from compat_patches.layers.tracing import is_eager


def following_input(original: Function) -> Function:
    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("x", kwargs.get("hidden_states"))
        # Vision models pass sizes or positions instead, which say nothing about where to compute.
        if isinstance(x, Tensor) and is_eager(x) and x.dim() > 1 and x.is_floating_point() and not x.is_meta:
            device = x.device
            move_tables(self, device)
            args = tuple(moved(value, device) for value in args)
            kwargs = {key: moved(value, device) for key, value in kwargs.items()}
        return original(self, *args, **kwargs)

    return forward


def move_tables(rotary: torch.nn.Module, device: torch.device) -> None:
    """Plain attributes too: dynamic scaling restores `original_inv_freq`, which `Module.to` leaves behind."""
    for tables in (rotary._buffers, vars(rotary)):
        for name, value in tables.items():
            if isinstance(value, Tensor) and value.device != device:
                with torch.inference_mode(False):  # the table outlives this call, and may be used in training
                    tables[name] = moved(value, device)


def moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) and value.device != device and not value.is_meta else value
