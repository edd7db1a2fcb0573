"""Puts packed layers into an empty model, wherever the checkpoint has packed tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats.bit_fields import ceil_div
from ..formats.storage import ACTIVATION_SCALES, Storage
from ..layers.embedding import can_look_up
from ..layers.linear import PackedModule, QuantizedLinear, pack_in_place
from ..layers.plain_linear import is_plain_linear
from ..layers.scaled_activation import ScaledActivation
from .dialects import DIALECTS, NoPlace, Scheme
from .files import Checkpoint, first_of
from .stacks import ALTERNATE, WHOLE, Stack

_SPARE = ("weight", "g_idx")  # some tools leave these beside a packed weight that has no use for them


class PackedLayer(NamedTuple):
    path: str  # in the model
    key: str  # in the checkpoint
    module: PackedModule
    storage: Storage
    tensors: dict[str, Tensor]  # the checkpoint's, for each of the module's placeholders


def pack_layers(
    model: nn.Module, checkpoint: Checkpoint, names: dict[str, str], scheme: Scheme
) -> tuple[list[PackedLayer], dict[str, ValueError]]:
    """The layers, and why each of the others cannot be read. `names` maps the checkpoint's keys to the model's.

    The new modules' tensors are placeholders. A tensor that finds no layer is left for `faults_of_fit`.
    """
    modules, layers, faults = dict(model.named_modules()), [], {}
    codes = {dialect.codes_name for dialect in DIALECTS.values()}

    def place(path: str, module: nn.Module) -> None:
        parent, _, child = path.rpartition(".")
        setattr(modules[parent], child, module)

    for key, tensors in checkpoint.packed_layers.items():
        path = names.get(f"{key}.{min(tensors.keys() & codes, default='')}", "").rpartition(".")[0]
        if path and path in modules:
            try:
                for stack in stacks_of(checkpoint, key):
                    _require_whole_blocks(stack, key, modules[path], scheme)
                layers.append(_packed(modules[path], path, key, tensors, scheme))
                place(path, layers[-1].module)
            except ValueError as error:
                faults[key] = error
    for key, name in names.items():
        path, _, kind = name.rpartition(".")
        if path not in modules or key.rpartition(".")[0] in checkpoint.packed_layers:
            continue
        if kind == "scales" and not modules[path].state_dict():
            place(path, ScaledActivation(modules[path], _placeholder(checkpoint.tensors[key])))
        elif kind in ACTIVATION_SCALES and not hasattr(modules[path], kind):
            modules[path].register_buffer(kind, _placeholder(checkpoint.tensors[key]))
            vars(modules[path]).setdefault("unused_buffers", []).append(kind)
    return layers, faults


def copy_for_head(table: PackedLayer, head: nn.Module, path: str, scheme: Scheme) -> PackedLayer:
    """A layer with the weight of a packed embedding. It may hold the tensors in another form, so it gets a copy."""
    return _packed(head, path, table.key, {name: tensor.clone() for name, tensor in table.tensors.items()}, scheme)


def stacks_of(checkpoint: Checkpoint, layer: str) -> list[Stack]:
    """Those that this layer's tensors are views of."""
    origins = (checkpoint.origins.get(f"{layer}.{name}") for name in checkpoint.packed_layers[layer])
    return [origin.stack for origin in origins if origin and origin.stack]


def checked_storage(
    key: str, in_features: int, out_features: int, tensors: dict[str, Tensor], scheme: Scheme
) -> Storage:
    """Raises ValueError unless these are all the tensors of such a layer."""
    try:
        storage = scheme.storage(key, in_features, out_features, tensors)
    except ValueError as error:
        raise type(error)(f"in {key}, {error}") from None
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
    if matrix is None or matrix.dim() != 2:
        raise NoPlace(f"{key} is packed in the checkpoint, but is a {kind} in the model, not a linear layer")
    in_features, out_features = matrix.shape if kind == "Conv1D" else reversed(matrix.shape)
    storage = checked_storage(key, in_features, out_features, tensors, scheme)
    if isinstance(dense, nn.Embedding) and not can_look_up(storage.layout):
        raise NoPlace(f"{key} is packed in the checkpoint, but is a {kind}, whose rows cannot be read from {storage}")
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


def _require_whole_blocks(stack: Stack, key: str, dense: Any, scheme: Scheme) -> None:
    """Gate and up can be taken apart only if no block of scales has rows of both."""
    if stack.is_parameter and stack.cut != WHOLE and len(stack.shape) == 3 and "scale" in stack.name:
        outputs, height = getattr(dense, "out_features", 0), stack.shape[1 + stack.is_transposed]
        for rows, _ in scheme.blocks(key):
            if rows > 1 and height == ceil_div(2 * outputs, rows) and (outputs % rows or stack.cut == ALTERNATE):
                raise NoPlace(f"in {stack.key} of {key}, a block of {rows} rows holds some of the gate and some of up")


def _placeholder(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
