"""A rotary embedding computes on the device of the activations that it is given.

Its tables follow the input and its arithmetic is untouched, so the values are those of a model
that was on that device all along. Upstream's own fix, from 4.50, leaves out `position_ids`,
several families and remote code.
"""

from __future__ import annotations

import re
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from compat_patches.editor import Editor, Function
from compat_patches.layers.tracing import is_eager
from compat_patches.record import Unrelated

_ROTARY_NAME = re.compile(r"Rotary|Ro[Pp][Ee](?![a-z])")


def install(module: ModuleType, editor: Editor) -> None:
    names = [
        name
        for name, value in list(vars(module).items())
        if isinstance(value, type)
        and issubclass(value, torch.nn.Module)
        and value.__module__ == module.__name__
        and "forward" in vars(value)
        and _ROTARY_NAME.search(name)
        and "Attention" not in name
    ]
    if not names:
        raise Unrelated(f"{module.__name__} has no rotary embedding")
    for name in names:
        editor.wrap(f"{name}.forward", _following_input)


def follow_awq_layers(module: ModuleType, editor: Editor) -> None:
    """AutoAWQ computes the embeddings once and spreads the layers over all GPUs. Before 0.2.8 it does not move them."""

    def before_each_layer(original: Function) -> Function:
        def get_input_feat(self: Any, layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            embeddings = self.module_kwargs.get("position_embeddings")
            if isinstance(embeddings, tuple):
                device = next(layer.parameters()).device
                self.module_kwargs["position_embeddings"] = tuple(_moved(part, device) for part in embeddings)
            return original(self, layer, *args, **kwargs)

        return get_input_feat

    editor.wrap("AwqQuantizer._get_input_feat", before_each_layer, ("self", "layer"))


def _following_input(original: Function) -> Function:
    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("x", kwargs.get("hidden_states"))
        # Vision models pass sizes or positions instead, which say nothing about where to compute.
        if isinstance(x, Tensor) and is_eager(x) and x.dim() > 1 and x.is_floating_point() and not x.is_meta:
            device = x.device
            _move_tables(self, device)
            args = tuple(_moved(value, device) for value in args)
            kwargs = {key: _moved(value, device) for key, value in kwargs.items()}
        return original(self, *args, **kwargs)

    return forward


def _move_tables(rotary: torch.nn.Module, device: torch.device) -> None:
    """Plain attributes too: dynamic scaling restores `original_inv_freq`, which `Module.to` leaves behind."""
    for tables in (rotary._buffers, vars(rotary)):
        for name, value in tables.items():
            if isinstance(value, Tensor) and value.device != device:
                with torch.inference_mode(False):  # the table outlives this call, and may be used in training
                    tables[name] = _moved(value, device)


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) and value.device != device and not value.is_meta else value
