"""Puts packed layers into an empty model, wherever the checkpoint has packed tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import Layout, PackedWeight
from ..layers.linear import QuantizedLinear, pack_in_place
from ..layers.scaled_activation import ScaledActivation
from .dialects import Scheme


def pack_layers(model: nn.Module, tensors: Mapping[str, Tensor], names: dict[str, str], scheme: Scheme) -> list[str]:
    """`names` maps the checkpoint's keys to the model's. Returns the paths of the new modules.

    Their tensors are placeholders, for the caller to load. A tensor that finds no layer is left for `check_fit`.
    """
    modules, paths, qweight = dict(model.named_modules()), [], scheme.format.tensor_names["qweight"]
    for key, name in names.items():
        stored, _, kind = key.rpartition(".")
        path = name.rpartition(".")[0]
        if path not in modules:
            continue
        if kind == qweight:
            packed = _packed(modules[path], stored, tensors, scheme)
        elif kind == "scales" and f"{stored}.{qweight}" not in tensors and not modules[path].state_dict():
            packed = ScaledActivation(modules[path], _placeholder(tensors[key]))
        else:
            continue
        parent, _, child = path.rpartition(".")
        setattr(modules[parent], child, packed)
        paths.append(path)
    return paths


def _packed(dense: Any, stored: str, tensors: Mapping[str, Tensor], scheme: Scheme) -> nn.Module:
    matrix, kind = dense._parameters.get("weight"), type(dense).__name__
    if matrix is None or matrix.dim() != 2 or isinstance(dense, nn.Embedding):
        raise ValueError(f"{stored} is packed in the checkpoint, but is a {kind} in the model, not a linear layer")
    layout = scheme.layout(stored, *(matrix.shape if kind == "Conv1D" else reversed(matrix.shape)))
    found = _stored_tensors(stored, layout, tensors, scheme)
    weight = PackedWeight(layout, **{field: _placeholder(tensor) for field, tensor in found.items()})
    if not kind.endswith(("Linear", "Conv1D")):
        pack_in_place(dense, weight)
        return dense  # type: ignore[no-any-return]
    bias = tensors.get(f"{stored}.bias")
    if bias is not None or dense.bias is not None:
        weight = weight._replace(bias=matrix.new_empty(layout.out_features, device="meta"))
    return QuantizedLinear(weight, bias_is_zero=dense.bias is None and bias is not None and not bias.any())


def _stored_tensors(stored: str, layout: Layout, tensors: Mapping[str, Tensor], scheme: Scheme) -> dict[str, Tensor]:
    """One layer's tensors, by their field of `PackedWeight`, once they are known to fit the layout."""
    found = {}
    for field, spec in layout.tensor_specs().items():
        key = f"{stored}.{layout.tensor_names[field]}"
        if key in tensors:
            found[field] = tensors[key]
        elif not spec.optional or scheme.requires(field):
            raise ValueError(f"{key} is missing from the checkpoint, and {stored} cannot be read without it")
    weight = PackedWeight(layout, **found)
    try:
        weight.check()
        weight.is_act_order()
    except (ValueError, TypeError) as error:
        raise ValueError(f"the config contradicts the tensors: in {stored}, {error}") from None
    return found


def _placeholder(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
