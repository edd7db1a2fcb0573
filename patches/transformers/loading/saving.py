"""`save_pretrained` for a packed model, whichever loader read it. Any other model is saved as ever."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compat_patches.checkpoints.build import checked_storage
from compat_patches.checkpoints.saving import replacing_model
from compat_patches.editor import Function
from compat_patches.layers.linear import PackedModule
from compat_patches.layers.repacking import is_saving

from ..._shared.hub import source_for
from ..._shared.quantizing.saved_config import add_older_names, editing_config
from ..._shared.scoped import bound, setting, substituted
from .found import Found, find_packed


def saving_safely(original: Function) -> Function:
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if not _saves_packed_weights(self):
            return original(self, save_directory, *args, **kwargs)
        options, folder = bound(original, self, save_directory, *args, **kwargs).arguments, Path(save_directory)
        if folder.is_file():  # which transformers only logs
            raise NotADirectoryError(f"Cannot save the model in {folder}, which is a file.")
        if options.get("push_to_hub"):  # by default the folder's name
            kwargs.setdefault("repo_id", folder.name)
        with replacing_model(folder, options.get("variant")) as staged, substituted(self, **_methods_for_saving(self)):
            with setting(is_saving, True), substituted(self, **_conversions_for_saving(self)):
                original(self, str(staged), *args, **kwargs)
            _add_older_names(staged)
            _require_stored_form(self, staged, options.get("variant"))
        return None

    return save_pretrained


def _saves_packed_weights(model: Any) -> bool:
    """With an adapter loaded, transformers saves only that."""
    if getattr(model.config, "quantization_config", None) is None or getattr(model, "_hf_peft_config_loaded", False):
        return False
    return any(isinstance(module, PackedModule) or hasattr(module, "qweight") for module in model.modules())


def _methods_for_saving(model: Any) -> dict[str, Function]:
    get_parameter, upload = model.get_parameter, model._upload_modified_files

    def get_parameter_or_buffer(name: str) -> Any:
        """transformers 4.57 takes each offloaded tensor for a parameter."""
        try:
            return get_parameter(name)
        except AttributeError:
            return model.get_buffer(name)

    def upload_with_older_names(folder: str, *args: Any, **kwargs: Any) -> Any:
        _add_older_names(Path(folder))
        return upload(folder, *args, **kwargs)

    return {"get_parameter": get_parameter_or_buffer, "_upload_modified_files": upload_with_older_names}


def _conversions_for_saving(model: Any) -> dict[str, list[Any]]:
    """transformers 5 rejoins what it split on loading, such as q, k and v. That would garble packed tensors."""
    if not (steps := getattr(model, "_weight_conversions", None)):
        return {}
    keys = [f"{path}.qweight" for path, module in model.named_modules() if isinstance(module, PackedModule)]

    def touches_packed(step: Any) -> bool:
        reverse = step.reverse_transform()
        return any(reverse.rename_source_key(key)[1] for key in keys)

    return {"_weight_conversions": [s for s in steps if not (hasattr(s, "operations") and touches_packed(s))]}


def _require_stored_form(model: Any, folder: Path, variant: str | None) -> None:
    """Some of gptqmodel's layers rearrange their tensors for a kernel, and would be saved in that form."""
    layers = {path: layer for path, layer in model.named_modules() if type(layer).__module__.startswith("gptqmodel.")}
    if not layers or not (folder / "config.json").exists():
        return
    found = find_packed(source_for(folder, {"variant": variant}))
    if not isinstance(found, Found) or found.scheme.unsupported():
        return
    try:
        for key, tensors in found.checkpoint.packed_layers.items():
            if key in layers:
                checked_storage(key, layers[key].in_features, layers[key].out_features, tensors, found.scheme)
    except ValueError as error:
        raise ValueError(
            "Cannot save this model: gptqmodel has rearranged its tensors for a kernel, and nothing could read them "
            "back. Load it with COMPAT_PATCHES_KERNELS=triton to save it."
        ) from error


def _add_older_names(folder: Path) -> None:
    if (folder / "config.json").exists():  # only the main process writes it
        with editing_config(folder) as settings:
            add_older_names(settings)
