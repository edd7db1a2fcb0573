"""`save_pretrained` for a model that is or was packed, or that replaces a quantized one. Any other is saved as ever."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import modeling_utils

from compat_patches.checkpoints.build import checked_storage
from compat_patches.checkpoints.saving import has_killed_save, replacing_model
from compat_patches.checkpoints.saving.replaced import holds_quantized_model
from compat_patches.editor import Function
from compat_patches.layers.linear import PackedModule

from ..._shared.export import was_dequantized
from ..._shared.hub import source_for
from ..._shared.quantizing.saved_config import add_older_names, editing_config
from ..._shared.scoped import bound, setting, substituted
from ..moe.unfuse import upstream_conversions
from .found import Found, find_packed
from .writing import writing_as_stored

_BARRIER = "barrier_after_gathered_checkpoint_save"


class _Afterwards:
    """What transformers does at the end of a save, put off until the files are in their folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.uploading: list[Callable[[], object]] = []
        self.waiting: list[Callable[[], object]] = []  # for other ranks, which must not be left to hang


_afterwards: ContextVar[_Afterwards | None] = ContextVar("afterwards", default=None)


def saving_safely(original: Function) -> Function:
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        folder, is_packed = Path(save_directory), _has_packed_weights(self)
        is_ours = is_packed or was_dequantized(self) or has_killed_save(folder) or holds_quantized_model(folder)
        # With an adapter loaded, transformers saves only that. A distributed checkpoint is written by all ranks.
        if not is_ours or getattr(self, "_hf_peft_config_loaded", False) or kwargs.get("distributed_checkpoint"):
            return original(self, save_directory, *args, **kwargs)
        call, afterwards = bound(original, self, save_directory, *args, **kwargs), _Afterwards(folder)
        options = call.arguments
        if folder.is_file():  # which transformers only logs
            raise NotADirectoryError(f"Cannot save the model in {folder}, which is a file.")
        if options.get("push_to_hub"):  # by default the folder's name
            options["kwargs"].setdefault("repo_id", folder.name)
        try:
            with replacing_model(folder, options.get("variant")) as staged, ExitStack() as changes:
                changes.enter_context(setting(_afterwards, afterwards))
                changes.enter_context(substituted(modeling_utils, **_putting_off_the_model_card()))
                changes.enter_context(substituted(self, **_methods_for_saving(self), **_conversions_for_saving(self)))
                options["save_directory"] = str(staged)
                with writing_as_stored(self, staged, call) if is_packed else nullcontext():
                    original(*call.args, **call.kwargs)
                if (staged / "config.json").exists() and is_packed:  # only the main process writes it
                    with editing_config(staged) as settings:
                        add_older_names(settings)
                    _require_stored_form(self, staged, options.get("variant"))
            for step in afterwards.uploading:
                step()
        finally:
            for step in afterwards.waiting:
                step()
        return None

    return save_pretrained


def _has_packed_weights(model: Any) -> bool:
    if getattr(model.config, "quantization_config", None) is None:
        return False
    return any(isinstance(module, PackedModule) or hasattr(module, "qweight") for module in model.modules())


def _putting_off_the_model_card() -> dict[str, Function]:
    """Making it asks the Hub, which may fail."""
    make: Any = vars(modeling_utils).get("create_and_tag_model_card")

    def make_later(*args: Any, **kwargs: Any) -> Any:
        if (afterwards := _afterwards.get()) is None:  # another thread's save
            return make(*args, **kwargs)

        def write() -> None:
            card, path = make(*args, **kwargs), afterwards.folder / "README.md"
            if path.is_symlink():  # into the Hub's cache, for one
                path.unlink()
            card.save(str(path))

        return SimpleNamespace(save=lambda path: afterwards.uploading.append(write))

    return {"create_and_tag_model_card": make_later} if make else {}


def _methods_for_saving(model: Any) -> dict[str, Function]:
    get_parameter, upload = model.get_parameter, model._upload_modified_files
    barrier: Any = getattr(model, _BARRIER, None)

    def get_parameter_or_buffer(name: str) -> Any:
        """transformers 4.57 takes each offloaded tensor for a parameter."""
        try:
            return get_parameter(name)
        except AttributeError:
            return model.get_buffer(name)

    def upload_later(staged: str, repo_id: str, timestamps: Any, **options: Any) -> Any:
        if (afterwards := _afterwards.get()) is None:
            return upload(staged, repo_id, timestamps, **options)
        folder, written = afterwards.folder, {*os.listdir(staged), "README.md"}

        def upload_what_was_written() -> None:
            """transformers takes the files that are newer than the time that it has for them."""
            upload(str(folder), repo_id, dict.fromkeys(set(os.listdir(folder)) - written, math.inf), **options)

        if "config.json" in written:
            afterwards.uploading.append(upload_what_was_written)
        return None

    def wait_later(*args: Any) -> None:
        if (afterwards := _afterwards.get()) is None:
            barrier(*args)
        else:
            afterwards.waiting.append(lambda: barrier(*args))

    methods: dict[str, Function] = {"get_parameter": get_parameter_or_buffer, "_upload_modified_files": upload_later}
    return {**methods, _BARRIER: wait_later} if barrier else methods


def _conversions_for_saving(model: Any) -> dict[str, list[Any]]:
    """transformers 5 rejoins what it split on loading, such as q, k and v. That would garble packed tensors."""
    layers = ((path, module) for path, module in model.named_modules() if isinstance(module, PackedModule))
    keys = [f"{path}.{next(iter(module.storage.parts()))}" for path, module in layers]
    steps = getattr(model, "_weight_conversions", None)
    if keys and steps is None:  # with no record of a load, it reverses these
        usual = upstream_conversions(model, add_legacy=False)
        steps = [step for step in usual if type(step).__name__ != "PrefixChange"]
    if not steps:
        return {}

    def touches_packed(step: Any) -> bool:
        reverse = step.reverse_transform()
        return any(reverse.rename_source_key(key)[1] for key in keys)

    return {"_weight_conversions": [s for s in steps if not (hasattr(s, "operations") and touches_packed(s))]}


def _require_stored_form(model: Any, folder: Path, variant: str | None) -> None:
    """Some of gptqmodel's layers rearrange their tensors for a kernel, and would be saved in that form."""
    layers = {path: layer for path, layer in model.named_modules() if type(layer).__module__.startswith("gptqmodel.")}
    if not layers:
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
