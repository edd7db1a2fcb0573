"""Puts packed layers into an empty model, wherever the checkpoint has packed tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats.storage import Storage
from ..layers.linear import PackedModule, QuantizedLinear, pack_in_place
from ..layers.plain_linear import is_plain_linear
from ..layers.scaled_activation import ScaledActivation
from .dialects import Scheme
from .files import Checkpoint, first_of

_SPARE = ("weight", "g_idx")  # some tools leave these beside a packed weight that has no use for them


class PackedLayer(NamedTuple):
    path: str  # in the model
    key: str  # in the checkpoint
    module: PackedModule
    storage: Storage
    tensors: dict[str, Tensor]  # the checkpoint's, for each of the module's placeholders


def pack_layers(
    model: nn.Module, checkpoint: Checkpoint, names: dict[str, str], scheme: Scheme
) -> tuple[list[PackedLayer], dict[str, str]]:
    """The layers, and why each of the others cannot be read. `names` maps the checkpoint's keys to the model's.

    The new modules' tensors are placeholders. A tensor that finds no layer is left for `faults_of_fit`.
    """
    modules, layers, faults, qweight = dict(model.named_modules()), [], {}, scheme.tensor_names["qweight"]

    def place(path: str, module: nn.Module) -> None:
        parent, _, child = path.rpartition(".")
        setattr(modules[parent], child, module)

    for key, tensors in checkpoint.packed_layers.items():
        path = names.get(f"{key}.{qweight}", "").rpartition(".")[0]
        if path and path in modules:
            try:
                layers.append(_packed(modules[path], path, key, tensors, scheme))
                place(path, layers[-1].module)
            except ValueError as error:
                faults[key] = str(error)
    for key, name in names.items():
        path, _, kind = name.rpartition(".")
        is_beside_weight = kind != "scales" or key.rpartition(".")[0] in checkpoint.packed_layers
        if not is_beside_weight and path in modules and not modules[path].state_dict():
            place(path, ScaledActivation(modules[path], _placeholder(checkpoint.tensors[key])))
    return layers, faults


def checked_storage(
    key: str, in_features: int, out_features: int, tensors: dict[str, Tensor], scheme: Scheme
) -> Storage:
    """Raises ValueError unless these are all the tensors of such a layer."""
    storage = scheme.storage(key, in_features, out_features, tensors)
    g_idx, specs = scheme.tensor_names.get("g_idx", ""), storage.specs()
    for name, spec in specs.items():
        if name not in tensors and (not spec.optional or (scheme.has_act_order(key) and storage.layout.groups > 1)):
            raise ValueError(f"{key}.{name} is missing from the checkpoint, and {key} cannot be read without it")
    try:
        storage.check(tensors)
        if g_idx in tensors and g_idx in specs:
            storage.layout.is_act_order({"g_idx": tensors[g_idx]})
    except ValueError as error:
        raise ValueError(f"the config contradicts the tensors: in {key}, {error}") from None
    return storage


def _packed(dense: Any, path: str, key: str, tensors: dict[str, Tensor], scheme: Scheme) -> PackedLayer:
    matrix, kind = dense._parameters.get("weight"), type(dense).__name__
    if matrix is None or matrix.dim() != 2 or isinstance(dense, nn.Embedding):
        raise ValueError(f"{key} is packed in the checkpoint, but is a {kind} in the model, not a linear layer")
    in_features, out_features = matrix.shape if kind == "Conv1D" else reversed(matrix.shape)
    storage = checked_storage(key, in_features, out_features, tensors, scheme)
    known = {*storage.specs(), *storage.records()}
    if unknown := tensors.keys() - {*known, "bias", *_SPARE, *dense._parameters, *dense._buffers}:
        raise ValueError(f"{key} has tensors that its format does not: {first_of(unknown)}")

    held = {name: tensor for name, tensor in tensors.items() if name in known}
    placeholders = {name: _placeholder(tensor) for name, tensor in held.items()}
    if not (kind.endswith(("Linear", "Conv1D")) and is_plain_linear(dense)):  # it keeps its class, and any bias
        pack_in_place(dense, storage, placeholders)
        return PackedLayer(path, key, dense, storage, held)

    bias, placeholder = tensors.get("bias"), None
    if bias is not None:
        held["bias"], placeholder = bias.to(matrix.dtype), matrix.new_empty(out_features, device="meta")
    elif dense.bias is not None:
        raise ValueError(f"the checkpoint lacks these weights, which would be left random: {key}.bias")
    is_zero = dense.bias is None and bias is not None and not bias.is_meta and not bias.any()
    return PackedLayer(path, key, QuantizedLinear.of_stored(storage, placeholders, placeholder, is_zero), storage, held)


def _placeholder(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
