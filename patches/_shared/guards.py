"""Wrappers that several libraries need. They step aside while torch.compile or torch.fx traces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from compat_patches.editor import Function
from compat_patches.layers.tracing import is_eager


def on_device_of_input(original: Function) -> Function:
    """Runs a function, its allocations included, on the GPU of its first tensor argument."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        tensor = _first_tensor(args, kwargs)
        if not is_eager(tensor) or not tensor.is_cuda:
            return original(*args, **kwargs)
        with torch.cuda.device(tensor.device):
            return original(*args, **kwargs)

    return guarded


def on_device_of_weights(original: Function) -> Function:
    """For a method that takes no input, and leaves its layer's GPU current when it returns."""

    def guarded(layer: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.cuda.device_of(layer.qweight):
            return original(layer, *args, **kwargs)

    return guarded


def skipping_empty_input(in_features: str, out_features: str) -> Callable[[Function], Function]:
    """Wraps a linear layer's `forward`. The arguments name the attributes that hold its sizes."""

    def wrap(original: Function) -> Function:
        def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
            x = _first_tensor(args, kwargs)
            if is_eager(x) and x.numel() == 0 and x.shape[-1] == getattr(layer, in_features):
                return x[..., :1] * x.new_empty(getattr(layer, out_features))  # a product stays in the autograd graph
            return original(layer, *args, **kwargs)

        return forward

    return wrap


def _first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            return value
    return None
