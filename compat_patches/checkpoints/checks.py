"""What must hold of a quantized model, whoever loads it: no packed tensor dropped, and no weight left unloaded."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch import nn

from ..formats import FORMATS
from .files import Checkpoint, first_of, packed_layers

_PACKED = tuple(
    {f".{name}" for each in FORMATS.values() for field, name in each.tensor_names.items() if field != "g_idx"}
)
_COMPUTED = (".g_idx", ".inv_freq", ".position_ids", ".masked_bias")  # buffers that are right without being loaded


def check_fit(model: nn.Module, checkpoint: Checkpoint, names: dict[str, str]) -> None:
    """Call on the empty model. `names` maps the checkpoint's keys to the model's."""
    held, tensors = model.state_dict(), checkpoint.tensors
    packed = {
        *(f"{layer}.B" for layer in checkpoint.packed_layers()),
        *(key for key in tensors if key.endswith(_PACKED)),
    }
    _refuse_dropped(model, [key for key, name in names.items() if key in packed and name not in held])
    if absent := {name for name in held if name.endswith(_PACKED)} - set(names.values()):
        raise ValueError(f"the checkpoint lacks these packed tensors: {first_of(absent)}")
    for key, name in names.items():
        if name in held and held[name].shape != tensors[key].shape and name.endswith(key.rpartition(".")[2]):
            raise ValueError(
                f"the config contradicts the tensors: {key} has shape {tuple(tensors[key].shape)}, "
                f"but the model needs {tuple(held[name].shape)}"
            )


def check_was_dense(model: nn.Module, missing: Collection[str], unexpected: Iterable[str]) -> None:
    """Call on a model that was loaded as dense. Raises if a layer's weight was there after all, but packed."""
    missing, unexpected = set(missing), list(unexpected)
    layers = {layer for layer in packed_layers(unexpected) if f"{layer}.weight" in missing}
    _refuse_dropped(model, [key for key in unexpected if key.rpartition(".")[0] in layers])


def check_complete(unloaded: Iterable[str]) -> None:
    """Call with the names of the tensors that a load did not fill."""
    if random := [name for name in unloaded if not name.endswith(_COMPUTED)]:
        raise ValueError(f"the checkpoint lacks these weights, which would be left random: {first_of(random)}")


def _refuse_dropped(model: nn.Module, keys: list[str]) -> None:
    if keys:
        raise ValueError(
            f"{type(model).__name__}, as its config describes it, has no place for these packed tensors: "
            + first_of(keys)
        )
