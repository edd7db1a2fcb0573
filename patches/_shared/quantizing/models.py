"""Looks into, and prepares, a model that is quantized layer by layer."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

import torch
from torch import nn

from ..scoped import Overlay


class _LayerRecorder(nn.Module):
    """Base for the class that a quantizer puts in the first layer's place, with that layer as its `module`."""

    def __getattr__(self, name: str) -> Any:
        children = vars(self).get("_modules", {})
        if "module" in children and name != "module":
            return getattr(children["module"], name)  # models read their layers' `attention_type`, for one
        return super().__getattr__(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Only keywords are recorded, and some models pass the mask by position."""
        _, *names = inspect.signature(self.module.forward).parameters
        return super().__call__(*args[:1], **dict(zip(names, args[1:])), **kwargs)


# Both libraries define that class inside a function, as a subclass of `nn.Module`.
NN_WITH_RECORDER = Overlay(torch.nn, Module=_LayerRecorder)


def moe_blocks(layer: nn.Module) -> dict[str, Any]:
    """The modules that hold a router, `gate`, and its `experts`."""
    return {name: block for name, block in layer.named_modules() if {"gate", "experts"} <= block._modules.keys()}


def recall_offloaded_weights(model: nn.Module) -> None:
    """accelerate leaves placeholders where it has offloaded. The quantizers need the values, and move them."""
    if any(parameter.is_meta for parameter in model.parameters()):
        importlib.import_module("accelerate.hooks").remove_hook_from_module(model, recurse=True)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"Cannot quantize a model that is offloaded to disk, as {name} is. Load it on the CPU.")
