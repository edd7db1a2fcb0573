"""Puts packed layers into an empty model, wherever the checkpoint has packed tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from compat_patches.kernels.layouts import Layout, is_act_order
from compat_patches.layers.module import QuantizedLinear, ScaledActivation, pack_in_place, packed_shapes

from .settings import Settings

_OF_AN_EXPERT = re.compile(r"experts\.\d+\.\w+\.qweight$")


def has_packed_experts(tensors: Mapping[str, Tensor]) -> bool:
    return any(map(_OF_AN_EXPERT.search, tensors))


def pack_layers(model: nn.Module, tensors: Mapping[str, Tensor], names: dict[str, str], settings: Settings) -> None:
    """`names` maps the checkpoint's keys to the model's. A tensor that finds no layer is left for `check_fit`."""
    modules = dict(model.named_modules())
    for key, name in names.items():
        stored, _, kind = key.rpartition(".")
        path = name.rpartition(".")[0]
        if path not in modules:
            continue
        if kind == "qweight":
            packed = _packed(modules[path], stored, tensors, settings)
        elif kind == "scales" and f"{stored}.qweight" not in tensors and not modules[path].state_dict():
            packed = ScaledActivation(modules[path], _placeholder(tensors[key]))
        else:
            continue
        parent_path, _, child = path.rpartition(".")
        parent: Any = modules[parent_path]
        setattr(parent, child, packed)
        # Some families initialise a layer's `weight` from its parent.
        parent._is_hf_initialized = not parent._non_persistent_buffers_set
        vars(packed)["_is_hf_initialized"] = True


def _packed(dense: Any, stored: str, tensors: Mapping[str, Tensor], settings: Settings) -> nn.Module:
    weight, kind = dense._parameters.get("weight"), type(dense).__name__
    if weight is None or weight.dim() != 2 or isinstance(dense, nn.Embedding):
        raise ValueError(f"{stored} is packed in the checkpoint, but is a {kind} in the model, not a linear layer")
    layout = settings.layout(stored, *(weight.shape if kind == "Conv1D" else reversed(weight.shape)))
    parts = {name: tensors.get(f"{stored}.{name}") for name in packed_shapes(layout)}
    if parts.get("g_idx") is None and not settings.values.get("desc_act"):
        parts.pop("g_idx", None)  # the oldest GPTQ checkpoints have none
    held = {name: _placeholder(_checked(stored, name, tensor, layout)) for name, tensor in parts.items()}
    packed = (layout, held["qweight"], held["scales"], held["qzeros"], held.get("g_idx"))

    if not kind.endswith(("Linear", "Conv1D")):
        pack_in_place(dense, *packed)
        return dense  # type: ignore[no-any-return]
    bias = tensors.get(f"{stored}.bias")
    has_bias = bias is not None or dense.bias is not None
    layer = QuantizedLinear(*packed, weight.new_empty(layout.out_features, device="meta") if has_bias else None)
    layer.bias_is_zero = dense.bias is None and bias is not None and not bias.any()
    return layer


def _checked(stored: str, name: str, tensor: Tensor | None, layout: Layout) -> Tensor:
    key, shape = f"{stored}.{name}", packed_shapes(layout)[name]
    if tensor is None:
        raise ValueError(f"{key} is missing from the checkpoint, and {stored}.qweight cannot be read without it")
    if tensor.shape != shape:
        raise ValueError(
            f"the config contradicts the tensors: {key} has shape {tuple(tensor.shape)}, but {layout.format.upper()} "
            f"with bits={layout.bits} and group_size={layout.group_size} needs {shape} for a layer with "
            f"{layout.in_features} inputs and {layout.out_features} outputs"
        )
    types = (torch.int32, torch.int64) if name == "g_idx" else (torch.int32,)
    if not (tensor.is_floating_point() if name == "scales" else tensor.dtype in types):
        raise ValueError(f"{key} is {tensor.dtype}, but must be {'a float' if name == 'scales' else types[0]}")
    if name == "g_idx":
        try:
            is_act_order(layout, tensor)
        except ValueError as error:
            raise ValueError(f"in {stored}, {error}") from None
    return tensor


def _placeholder(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
