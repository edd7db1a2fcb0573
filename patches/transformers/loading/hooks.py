"""The places where `from_pretrained` is joined. Outside one of our attempts, each does what it did."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from transformers.quantizers import auto

from compat_patches.editor import Editor, Function
from compat_patches.kernels import dispatch

from ...scoped import bound
from . import routes

_KINDS = (".safetensors", ".safetensors.index.json", ".bin", ".bin.index.json")


def install(module: ModuleType, editor: Editor) -> None:
    dispatch.allow_triton(editor.kernels != "torch")
    editor.remark = routes.describe_routes
    editor.wrap("PreTrainedModel.from_pretrained", _routing, ("cls", "pretrained_model_name_or_path"))
    editor.wrap("PreTrainedModel._load_pretrained_model", _watching_weights)
    editor.wrap("_add_variant", _naming_the_weights, ("weights_name",))
    if hasattr(module, "set_initialized_submodules"):
        editor.wrap("set_initialized_submodules", _in_linear_time, ("model", "state_dict_keys"))

    choice = editor.of(auto)
    choice.wrap("AutoHfQuantizer.from_config", _answering(lambda quantizer: quantizer))
    choice.wrap("AutoHfQuantizer.merge_quantization_configs", _answering(lambda ours: ours.quantization_config))
    if hasattr(auto.AutoHfQuantizer, "supports_quant_method"):  # from transformers 4.49
        choice.wrap("AutoHfQuantizer.supports_quant_method", _answering(lambda quantizer: True))


def _routing(original: Function) -> Function:
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        load = functools.partial(original, cls, pretrained_model_name_or_path, *args)
        return routes.route(load, pretrained_model_name_or_path, options)

    return from_pretrained


def _watching_weights(original: Function) -> Function:
    def load_pretrained_model(*args: Any, **kwargs: Any) -> Any:
        attempt, load = routes.current.get(), functools.partial(original, *args, **kwargs)
        if attempt is None:
            return load()
        given = bound(original, *args, **kwargs).arguments
        files = given.get("checkpoint_files") or given.get("resolved_archive_file") or []
        return attempt.load_weights(given["model"], [files] if isinstance(files, str) else files, load)

    return load_pretrained_model


def _naming_the_weights(original: Function) -> Function:
    """transformers passes each file name that it tries through this function."""

    def add_variant(weights_name: str, *args: Any, **kwargs: Any) -> Any:
        quantizer = routes.our_quantizer()
        if quantizer and any(weights_name.endswith(kind) and quantizer.entry.endswith(kind) for kind in _KINDS):
            return quantizer.entry
        return original(weights_name, *args, **kwargs)

    return add_variant


def _in_linear_time(original: Function) -> Function:
    """transformers 4.46 goes through every key for every module, which takes minutes for thousands of experts."""

    def mark_loaded(model: Any, state_dict_keys: Iterable[str]) -> Any:
        if routes.our_quantizer() is None:
            return original(model, state_dict_keys)
        loaded, others = set(state_dict_keys), {}
        for name, module in model.named_modules():
            if loaded.issuperset(module.state_dict(prefix=name and f"{name}.")):
                module._is_hf_initialized = True
            else:
                others[name] = module
        return others

    return mark_loaded


def _answering(answer: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def choose(*args: Any, **kwargs: Any) -> Any:
            quantizer = routes.our_quantizer()
            return original(*args, **kwargs) if quantizer is None else answer(quantizer)

        return choose

    return wrap
