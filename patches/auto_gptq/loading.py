"""Checks the checkpoint that `from_quantized` is about to load, and mends zero points that auto-gptq would misread."""

from __future__ import annotations

import os
from contextvars import ContextVar
from dataclasses import replace
from types import ModuleType
from typing import Any

from compat_patches.checkpoints.checks import refusals_of
from compat_patches.checkpoints.settings import declared_in, settings_beside
from compat_patches.checkpoints.source import CONFIG, stays_inside
from compat_patches.editor import Function

from .._shared.hub import HubSource, source_for
from .._shared.scoped import Overlay, bound, setting, substituted
from ..transformers.loading.found import Found, find_packed
from ..transformers.loading.library_checks import Checked, check_before_loading
from .v2_config import is_marked_v2

# auto-gptq gives every packed layer a bias of zeros. These are the ones that stand for none.
_spare_biases: ContextVar[set[str] | None] = ContextVar("spare_biases", default=None)


class _WrittenThrough(Overlay):
    """auto-gptq 0.6 mends accelerate 0.25 by assigning to this module. Without that, the codes are cast to floats."""

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)


def checking_checkpoint(module: ModuleType, original: Function) -> Function:
    accelerate, find_layers = module.accelerate, module.find_layers

    def noting_biases(*args: Any, **kwargs: Any) -> Any:
        layers = find_layers(*args, **kwargs)
        if (spare := _spare_biases.get()) is not None:
            spare.update(f"{name}.bias" for name, layer in layers.items() if layer.bias is None)
        return layers

    def load(model: Any, checkpoint: str, **options: Any) -> None:
        is_marlin = any(getattr(layer, "QUANT_TYPE", None) == "marlin" for layer in model.modules())  # which repacks
        checked = None if is_marlin else check_before_loading(model, checkpoint, "gptq", _spare_biases.get() or ())
        accelerate.utils.modeling.load_checkpoint_in_model(model, checkpoint=checkpoint, **options)
        if checked:
            _mend_zero_points(model, checked)

    modeling = _WrittenThrough(accelerate.utils.modeling, load_checkpoint_in_model=load)
    watched = Overlay(accelerate, utils=Overlay(accelerate.utils, modeling=modeling))

    def from_quantized(*args: Any, **kwargs: Any) -> Any:
        kwargs.update(_check_names(bound(original, *args, **kwargs).arguments, kwargs))
        with setting(_spare_biases, set()), substituted(module, accelerate=watched, find_layers=noting_biases):
            return original(*args, **kwargs)

    return from_quantized


def _check_names(call: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Before auto-gptq follows them. Returns the options that make it take every file from one commit."""
    source = source_for(call["model_name_or_path"], options)
    with refusals_of(source.name):
        files = [declared_in(source.read_json(CONFIG)), *settings_beside(source).values()]
        if source.failure and len(files) == 1:  # auto-gptq would take it that there is no quantize_config.json
            if not isinstance(found := find_packed(source), Found):
                raise source.failure
            found.with_weights()
        base = next(filter(None, (values.get("model_file_base_name") for values in files[1:2] or files)), None)
        if base and not call.get("model_basename") and not call.get("quantize_config"):
            # auto-gptq itself saves the whole path of shards that it has loaded.
            is_own_path = source.folder and os.path.isabs(str(base)) and stays_inside(source.folder, base)
            source.require_inside(os.path.basename(base) if is_own_path else base, "model_file_base_name")
    return {"revision": source.commit} if isinstance(source, HubSource) and source.commit else {}


def _mend_zero_points(model: Any, checked: Checked) -> None:
    for name, storage in checked.storages.items():
        layer, tensors = model.get_submodule(name), checked.checkpoint.packed_layers[name]
        peculiarity = checked.scheme and checked.scheme.peculiarity(name, tensors)
        if not peculiarity:
            continue
        weight = storage.read(tensors)
        as_read = replace(weight.layout, zero_offset=0 if is_marked_v2(layer) else 1)  # type: ignore[call-arg]
        qzeros = as_read.pack_zeros(weight.layout.unpack_zeros(weight.tensors["zeros"]))  # type: ignore[attr-defined]
        if layer.qzeros.is_meta or qzeros.equal(tensors["qzeros"]):  # it is offloaded, or the trouble lies elsewhere
            raise ValueError(f"auto-gptq would misread this checkpoint: {peculiarity}. Load it with from_pretrained.")
        layer.qzeros = qzeros.to(layer.qzeros.device)
