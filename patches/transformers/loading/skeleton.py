"""Turns the empty dense model that transformers builds into the empty model that a packed checkpoint fits."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from compat_patches.checkpoints.build import PackedLayer, pack_layers
from compat_patches.checkpoints.checks import faults_of_fit
from compat_patches.checkpoints.dialects import Scheme
from compat_patches.checkpoints.files import Checkpoint
from compat_patches.layers.experts import OwnGateExpert
from compat_patches.layers.linear import PackedModule
from compat_patches.layers.scaled_activation import ScaledActivation

from .names import names_in_model
from .release import release

_IN_AN_EXPERT = re.compile(r"(experts|put_linear)\.\d+\.\w+$")


class Skeleton(NamedTuple):
    names: dict[str, str]  # the checkpoint's keys -> the model's
    layers: list[PackedLayer]
    faults: list[str]


def make_skeleton(model: Any, checkpoint: Checkpoint, scheme: Scheme, key_mapping: dict[str, str] | None) -> Skeleton:
    if has_packed_experts(checkpoint):
        release.separate_experts(model, checkpoint)
    names = names_in_model(model, checkpoint.tensors, key_mapping)
    layers, faults = pack_layers(model, checkpoint, names, scheme)
    for module in model.modules():
        if isinstance(module, OwnGateExpert) and scheme.cuts_gate_up_in_halves:
            module.interleaved = False
        if ours := [child for child in module._modules.values() if isinstance(child, (PackedModule, ScaledActivation))]:
            # Some families initialise a layer's `weight` from its parent. transformers 5 must, to fill its buffers.
            computed = map(module._buffers.get, module._non_persistent_buffers_set)
            vars(module)["_is_hf_initialized"] = not any(getattr(buffer, "is_meta", False) for buffer in computed)
            for child in ours:
                vars(child)["_is_hf_initialized"] = True
    if isinstance(model.get_output_embeddings(), PackedModule):
        _untie_head(model)
    unjudged = {key: name for key, name in names.items() if key.rpartition(".")[0] not in faults} if faults else names
    return Skeleton(names, layers, [*faults.values(), *faults_of_fit(model, checkpoint, unjudged)])


def has_packed_experts(checkpoint: Checkpoint) -> bool:
    return any(map(_IN_AN_EXPERT.search, checkpoint.packed_layers))


def _untie_head(model: Any) -> None:
    """A packed head has weights of its own, whatever the config says."""
    for part in model.modules():
        if getattr(getattr(part, "config", None), "tie_word_embeddings", False):
            part.config.tie_word_embeddings = False
    head = next(path for path, module in model.named_modules() if module is model.get_output_embeddings())
    vars(model).get("all_tied_weights_keys", {}).pop(f"{head}.weight", None)
