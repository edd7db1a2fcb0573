"""What must hold of a quantized model on either route: no packed tensor dropped, and no weight left unloaded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from .checkpoint import first_of, packed_keys

_PACKED = (".qweight", ".qzeros", ".scales")
_COMPUTED = (".g_idx", ".inv_freq", ".position_ids", ".masked_bias")  # buffers that are right without being loaded


def check_fit(model: Any, tensors: Mapping[str, Tensor], names: dict[str, str]) -> None:
    """Call on the empty model. `names` maps the checkpoint's keys to the model's."""
    held = model.state_dict()
    packed = {*packed_keys(tensors), *(key for key in tensors if key.endswith(_PACKED))}
    if dropped := [key for key, name in names.items() if key in packed and name not in held]:
        raise ValueError(
            f"{type(model).__name__}, as its config describes it, has no place for these packed tensors: "
            + first_of(dropped)
        )
    if absent := {name for name in held if name.endswith(_PACKED)} - set(names.values()):
        raise ValueError(f"the checkpoint lacks these packed tensors: {first_of(absent)}")
    for key, name in names.items():
        if name in held and held[name].shape != tensors[key].shape and name.endswith(key.rpartition(".")[2]):
            raise ValueError(
                f"the config contradicts the tensors: {key} has shape {tuple(tensors[key].shape)}, "
                f"but the model needs {tuple(held[name].shape)}"
            )


def check_complete(model: Any, missing: Iterable[str]) -> None:
    """Call on the loaded model, with the keys that transformers did not find."""
    offloaded = {"cpu", "disk"} & set(map(str, getattr(model, "hf_device_map", {}).values()))
    empty = [] if offloaded else [name for name, parameter in model.named_parameters() if parameter.is_meta]
    unloaded = [name for name in {*missing, *empty} if not name.endswith(_COMPUTED) and not _is_new_head(model, name)]
    if unloaded:
        raise ValueError(f"the checkpoint lacks these weights, which would be left random: {first_of(unloaded)}")


def _is_new_head(model: Any, name: str) -> bool:
    """Whoever loads a language model as a classifier means to train the head, and transformers tells them to."""
    if model.can_generate() or type(model).__name__ in (model.config.architectures or ()):
        return False
    top = name.partition(".")[0]
    return model.base_model is not model and top != model.base_model_prefix and hasattr(model, top)
