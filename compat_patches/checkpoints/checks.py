"""What must hold of a quantized model, whoever loads it: no packed tensor dropped, and no weight left unloaded.

Each check yields its faults. A loader stops at the first, and the `check` command lists them all.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from torch import nn

from .files import Checkpoint, first_of, packed_layers

_PACKED = (".qweight", ".qzeros", ".scales", ".zeros", ".weight_packed", ".weight_scale", ".weight_zero_point", ".W_q")
_COMPUTED = (".g_idx", ".inv_freq", ".position_ids", ".masked_bias")  # buffers that are right without being loaded


def refuse(*faults: str) -> None:
    """Raises the first, if there is one."""
    if faults:
        others = f" ({len(faults) - 1} more faults follow)" if len(faults) > 1 else ""
        raise ValueError(faults[0] + others)


def faults_of_fit(model: nn.Module, checkpoint: Checkpoint, names: dict[str, str]) -> Iterator[str]:
    """Call on the empty model. `names` maps the checkpoint's keys to the model's."""
    held, tensors = model.state_dict(keep_vars=True), checkpoint.tensors
    packed = {*(f"{layer}.B" for layer in checkpoint.packed_layers), *(key for key in tensors if key.endswith(_PACKED))}
    yield from _dropped(model, [key for key, name in names.items() if key in packed and name not in held])
    if absent := {name for name in held if name.endswith(_PACKED)} - set(names.values()):
        yield f"the checkpoint lacks these packed tensors: {first_of(absent)}"
    for key, name in names.items():
        if name in held and held[name].shape != tensors[key].shape and name.endswith(key.rpartition(".")[2]):
            yield (
                f"the config contradicts the tensors: {key} has shape {tuple(tensors[key].shape)}, "
                f"but the model needs {tuple(held[name].shape)}"
            )


def faults_of_dense_load(model: nn.Module, missing: Collection[str], unexpected: Iterable[str]) -> Iterator[str]:
    """Call on a model that was loaded as dense. A layer's weight may have been there after all, but packed."""
    missing, unexpected = set(missing), list(unexpected)
    layers = {layer for layer in packed_layers(unexpected) if f"{layer}.weight" in missing}
    for fault in _dropped(model, [key for key in unexpected if key.rpartition(".")[0] in layers]):
        has_settings = getattr(model.config, "quantization_config", None) is not None
        yield fault if has_settings else f"quantization_config is null or missing in config.json, so {fault}"


def faults_of_gaps(unloaded: Iterable[str]) -> Iterator[str]:
    """Call with the names of the tensors that a load does not fill."""
    if random := [name for name in unloaded if not name.endswith(_COMPUTED)]:
        yield f"the checkpoint lacks these weights, which would be left random: {first_of(random)}"


def _dropped(model: nn.Module, keys: list[str]) -> Iterator[str]:
    if keys:
        kind = type(model).__name__
        yield f"{kind}, as its config describes it, has no place for these packed tensors: {first_of(keys)}"
