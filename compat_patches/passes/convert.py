"""Turns one kind of layer into another, in place, so that its hooks and every reference to it stay good."""

from __future__ import annotations

from collections.abc import Collection
from types import MethodType
from typing import Any

import torch
from torch import nn

from ..layers.binding import weight_on_our_kernels
from ..layers.linear import PackedModule, QuantizedLinear
from ..layers.snapshot import is_borrowed

_TORCHS_OWN = set(vars(nn.Module()))
_ACCELERATES = {"_hf_hook", "_old_forward", "forward"}


def packed_layers(model: nn.Module) -> dict[str, Any]:
    """By path."""
    return {path: module for path, module in model.named_modules() if is_packed(module)}


def is_packed(module: Any) -> bool:
    """Whether it is one of our packed modules, or one of upstream's layers that a patch has put in our care."""
    return isinstance(module, PackedModule) or (not is_borrowed(module) and weight_on_our_kernels(module) is not None)


def uncounted_weights(model: nn.Module) -> int:
    """How many more elements the dense model's parameters have than this one's."""
    count = 0
    for layer in packed_layers(model).values():
        if isinstance(layer, QuantizedLinear):
            count += (layer.in_features + (layer.bias is not None and not layer.bias_is_zero)) * layer.out_features
        elif isinstance(layer, PackedModule):  # a router, whose bias is an ordinary parameter
            count += layer.weight.numel() + sum(p.numel() for p in layer.parameters() if p.dim() == 1)
        else:
            weight = layer.packed_weight()
            count += (weight.layout.in_features + (weight.bias is not None)) * weight.layout.out_features
        count -= sum(parameter.numel() for parameter in layer.parameters())
    return count


def adopt_layers(model: nn.Module) -> None:
    """Makes AutoAWQ's and auto-gptq's layers `QuantizedLinear`s over the same tensors, which gives them a `weight`."""
    for layer in packed_layers(model).values():
        if not isinstance(layer, PackedModule):
            ours = QuantizedLinear(weight := layer.packed_weight())
            ours.dense_dtype = getattr(model, "dtype", weight.tensors["scales"].dtype)
            _become(layer, QuantizedLinear, vars(ours))


def make_dense(layer: Any, dtype: torch.dtype | None = None) -> None:
    """Gives one of our layers an ordinary, frozen weight in place of the packed one."""
    layer.dense_dtype = dtype or layer.dense_dtype
    weight = nn.Parameter(layer.dense_weight(), requires_grad=False)
    if isinstance(layer, QuantizedLinear):
        linear = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        linear.weight, bias = weight, None if layer.bias_is_zero else layer.bias
        if bias is not None:
            linear.bias = nn.Parameter(bias.detach().to(weight.dtype), bias.requires_grad)
        _become(layer, nn.Linear, vars(linear))
    else:  # a router, which keeps its own class and attributes
        _remove(
            layer, [*layer.storage.parts(), *layer.record_names, "dense_dtype", "storage", "record_names", "_holder"]
        )
        layer.__class__ = layer.dense_class
        layer.weight = weight


def _become(layer: nn.Module, kind: type[nn.Module], attributes: dict[str, Any]) -> None:
    kept = (_TORCHS_OWN | _ACCELERATES) - {"_buffers", "_parameters"}
    _remove(layer, [name for name in vars(layer) if name not in kept])
    vars(layer).update({name: value for name, value in attributes.items() if name not in kept})
    vars(layer)["_is_hf_initialized"] = True
    layer.__class__ = kind
    if "_old_forward" in vars(layer):  # accelerate's hook calls the method that it found
        vars(layer)["_old_forward"] = MethodType(kind.forward, layer)
    else:
        vars(layer).pop("forward", None)


def _remove(layer: nn.Module, names: Collection[str]) -> None:
    for table in (layer._buffers, layer._parameters, vars(layer)):
        for name in names:
            table.pop(name, None)
