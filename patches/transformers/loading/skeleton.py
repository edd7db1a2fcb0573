"""Turns the empty dense model that transformers builds into the empty model that a packed checkpoint fits."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from compat_patches.checkpoints.build import PackedLayer, copy_for_head, pack_layers, stacks_of
from compat_patches.checkpoints.checks import faults_of_fit, packed_keys
from compat_patches.checkpoints.dialects import NoPlace, Scheme
from compat_patches.checkpoints.files import Checkpoint
from compat_patches.checkpoints.saving.stored_names import numbers_in
from compat_patches.checkpoints.stacks import ALTERNATE
from compat_patches.formats.storage import CODES
from compat_patches.layers.experts import EvenlySplitExperts, Experts, OwnGateExpert
from compat_patches.layers.linear import PackedModule
from compat_patches.layers.scaled_activation import ScaledActivation

from .names import names_in_model, tied_embeddings
from .release import release

_IN_AN_EXPERT = re.compile(r"(experts|put_linear)\.\d+\.\w+$")
_DENSE_STACK = re.compile(r"\.experts\.down_proj$")
_OUR_MODULES = (PackedModule, ScaledActivation, Experts, EvenlySplitExperts)


class Skeleton(NamedTuple):
    names: dict[str, str]  # the checkpoint's keys -> the model's
    layers: list[PackedLayer]
    faults: list[str]
    lacks_places: bool  # whether some packed tensors, which may well be sound, fit none of our layers


def make_skeleton(model: Any, checkpoint: Checkpoint, scheme: Scheme, options: Mapping[str, Any]) -> Skeleton:
    """`options` are those of `from_pretrained`."""
    if has_packed_experts(checkpoint):
        dense = {numbers_in(key) for key in checkpoint.tensors if _DENSE_STACK.search(key)}
        release.separate_experts(model, checkpoint, lambda path: numbers_in(path) not in dense)
    names = names_in_model(model, checkpoint.tensors, options, checkpoint.config)
    layers, faults = pack_layers(model, checkpoint, names, scheme)
    _note_stacks(model, checkpoint, layers)
    layers += (heads := _pack_tied_head(model, layers, names, scheme))
    for module in model.modules():
        if isinstance(module, OwnGateExpert) and scheme.cuts_gate_up_in_halves:
            module.interleaved = False
        if ours := [child for child in module._modules.values() if isinstance(child, _OUR_MODULES)]:
            # Some families initialise a child's weights from its parent. transformers 5 must, to fill its buffers.
            for each in (module, *ours):
                computed = map(each._buffers.get, each._non_persistent_buffers_set)
                vars(each)["_is_hf_initialized"] = not any(getattr(buffer, "is_meta", False) for buffer in computed)
    faults |= _untie_packed(model, {layer.path for layer in layers})
    unjudged = {key: name for key, name in names.items() if key.rpartition(".")[0] not in faults} if faults else names
    copied = {f"{head.path}.{name}" for head in heads for name in head.tensors}
    of_fit = list(faults_of_fit(model, checkpoint, unjudged, bool(options.get("ignore_mismatched_sizes")), copied))
    lacks_places = bool(of_fit and _unplaced(model, checkpoint, unjudged)) or any(
        isinstance(fault, NoPlace) for fault in faults.values()
    )
    as_stored = [str(fault).replace(CODES, "weight") for fault in (*faults.values(), *of_fit)]
    return Skeleton(names, layers, as_stored, lacks_places)


def has_packed_experts(checkpoint: Checkpoint) -> bool:
    return any(map(_IN_AN_EXPERT.search, checkpoint.packed_layers))


def _unplaced(model: Any, checkpoint: Checkpoint, names: Mapping[str, str]) -> list[str]:
    """Scales whose weight is missing from the checkpoint do not count. No loader could do anything with those."""
    held = model.state_dict().keys()
    keys, gaps = [key for key in packed_keys(checkpoint, names) if names[key] not in held], held - names.values()
    has_codes = (key.rpartition(".")[0] in checkpoint.packed_layers for key in keys)
    return [key for key, has in zip(keys, has_codes) if has or f"{names[key].rpartition('.')[0]}.weight" not in gaps]


def _note_stacks(model: Any, checkpoint: Checkpoint, layers: list[PackedLayer]) -> None:
    """Tells each block how to stack its experts for a save, and each expert how its gate and up were taken apart."""
    for layer in layers if checkpoint.origins else ():
        if stacks := stacks_of(checkpoint, layer.key):
            block, number, _ = layer.path.rsplit(".", 2)
            experts = model.get_submodule(block)
            vars(experts).setdefault("stored_stacks", set()).update(stacks)
            fused = [each for each in stacks if each.is_parameter and each.name == CODES and len(each.projections) > 1]
            if fused and isinstance(expert := experts[int(number)], OwnGateExpert):
                expert.interleaved = fused[0].cut == ALTERNATE


def _pack_tied_head(
    model: Any, layers: list[PackedLayer], names: Mapping[str, str], scheme: Scheme
) -> list[PackedLayer]:
    """If the file has a packed embedding, and nothing for the head that is tied to it."""
    tables = [layer for layer in layers if isinstance(layer.module, nn.Embedding)]
    table, head = (tables and tied_embeddings(model)) or (None, None)
    if not isinstance(table, PackedModule) or type(head) is not nn.Linear:
        return []
    path = next(path for path, module in model.named_modules() if module is head)
    vars(model).get("all_tied_weights_keys", {}).pop(f"{path}.weight", None)
    _forget_tie(model)
    if f"{path}.weight" in names.values():
        return []
    copy = copy_for_head(next(layer for layer in tables if layer.module is table), head, path, scheme)
    model.set_output_embeddings(copy.module)
    return [copy]


def _forget_tie(model: Any) -> None:
    for part in model.modules():
        if getattr(getattr(part, "config", None), "tie_word_embeddings", False):
            part.config.tie_word_embeddings = False


def _untie_packed(model: Any, packed: set[str]) -> dict[str, ValueError]:
    """A packed layer has weights of its own, whatever the config says. Returns the faults of those tied to one."""
    if isinstance(model.get_output_embeddings(), PackedModule):
        _forget_tie(model)
    faults: dict[str, ValueError] = {}
    ties = vars(model).get("all_tied_weights_keys", {})  # from transformers 5
    for key, source_key in list(ties.items()):
        layer, source = key.rpartition(".")[0], source_key.rpartition(".")[0]
        if layer in packed and key.endswith(".weight"):
            del ties[key]
        elif source in packed and key.endswith(".weight"):
            faults[layer] = NoPlace(f"{layer} shares the weight of {source}, which is packed and cannot be shared")
    return faults
