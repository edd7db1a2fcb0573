"""LLaVA and Qwen-VL. transformers 4.52 moved their decoder, and 5.0 dropped the Auto class for them."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function
from compat_patches.engine.messages import warn_once
from compat_patches.engine.versions import is_at_least
from compat_patches.record import NotNeeded, Unrelated

from .._shared.scoped import Overlay, bound, substituted

_OLD_AUTO_CLASS = "AutoModelForVision2Seq"
_OTHER_KERNELS = ("use_exllama", "use_exllama_v2", "use_ipex", "use_qbits")
_PASSED_ON = ("torch_dtype", "trust_remote_code", "device_map", "max_memory", "offload_folder")


def in_loaders(module: ModuleType, editor: Editor) -> None:
    _require_new_layout()

    def dense_loader(original: Function) -> Function:
        def from_pretrained(cls: Any, model_path: str, model_type: str, *args: Any, **kwargs: Any) -> Any:
            if module.TRANSFORMERS_AUTO_MAPPING_DICT.get(model_type) != _OLD_AUTO_CLASS:
                return original(cls, model_path, model_type, *args, **kwargs)
            auto = Overlay(_auto_class(), from_pretrained=_load_dense)
            with substituted(module, transformers=Overlay(module.transformers, **{_OLD_AUTO_CLASS: auto})):
                return original(cls, model_path, model_type, *args, **kwargs)

        return from_pretrained

    def packed_loader(original: Function) -> Function:
        def from_quantized(cls: Any, *args: Any, **kwargs: Any) -> Any:
            call = bound(original, cls, *args, **kwargs).arguments
            if module.TRANSFORMERS_AUTO_MAPPING_DICT.get(call["model_type"]) != _OLD_AUTO_CLASS:
                return original(cls, *args, **kwargs)
            if call["fuse_layers"] and cls.fuse_layers is not module.BaseAWQForCausalLM.fuse_layers:
                warn_once("AutoAWQ cannot fuse a vision model of transformers 4.52 or later, so it is left unfused.")
            return _load_packed(cls, call)

        return from_quantized

    editor.wrap("BaseAWQForCausalLM.from_pretrained", dense_loader, ("self", "model_path", "model_type"))
    editor.wrap("BaseAWQForCausalLM.from_quantized", packed_loader, ("self", "model_path", "model_type"))


def in_family(module: ModuleType, editor: Editor) -> None:
    _require_new_layout()
    own = [kind for kind in vars(module).values() if isinstance(kind, type) and kind.__module__ == module.__name__]
    families = [kind.__name__ for kind in own if {"get_model_layers", "move_embed"} <= vars(kind).keys()]
    if not families:
        raise Unrelated
    for name in families:
        editor.wrap(f"{name}.get_model_layers", _or_else(lambda decoder: decoder.layers))
        editor.wrap(f"{name}.move_embed", _or_else(_move_embedding))


def in_quantizer(module: ModuleType, editor: Editor) -> None:
    _require_new_layout()
    editor.wrap("AwqQuantizer.init_quant", _keeping_recorded_arguments, ("self",))


def _keeping_recorded_arguments(original: Function) -> Function:
    """Upstream passes a layer's arguments through a method that is meant for the whole model's, and Qwen-VL's fails."""

    def init_quant(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(getattr(self.model, "model", None), "language_model"):
            return original(self, *args, **kwargs)
        with substituted(self.model, prepare_inputs_for_generation=lambda ids, **others: {"input_ids": ids, **others}):
            return original(self, *args, **kwargs)

    return init_quant


def _require_new_layout() -> None:
    if not is_at_least("transformers", "4.52"):
        raise NotNeeded("transformers lays out its vision models as AutoAWQ expects")


def _auto_class() -> Any:
    return importlib.import_module("transformers").AutoModelForImageTextToText


def _load_dense(*args: Any, **options: Any) -> Any:
    options.pop("use_cache", None)  # a setting of the decoder, which the whole model's constructor refuses
    return _auto_class().from_pretrained(*args, **options)


def _load_packed(family: Any, call: dict[str, Any]) -> Any:
    """AutoAWQ's loader renames no tensor, and a checkpoint may have the names of either layout."""
    for option in filter(call.get, (*_OTHER_KERNELS, "model_filename")):
        raise ValueError(f"{option} is not supported for a vision model on transformers 4.52 or later.")
    options = {name: call[name] for name in ("trust_remote_code", "max_seq_len", "download_kwargs")}
    folder, config, settings = family._load_config(
        family, call["model_path"], "", call["safetensors"], **options, **call["config_kwargs"]
    )
    model = _auto_class().from_pretrained(folder, config=config, **{n: call[n] for n in _PASSED_ON if n in call})
    return family(model, call["model_type"], is_quantized=True, config=config, quant_config=settings, processor=None)


def _or_else(on_decoder: Function) -> Callable[[Function], Function]:
    """Where a family's path to its decoder leads nowhere, takes the module that has the embedding and the layers."""

    def wrap(original: Function) -> Function:
        def method(model: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(model, *args, **kwargs)
            except AttributeError:
                decoders = [part for part in model.modules() if {"embed_tokens", "layers"} <= part._modules.keys()]
                if not decoders:
                    raise
            return on_decoder(decoders[0], *args, **kwargs)

        return method

    return wrap


def _move_embedding(decoder: Any, device: str) -> None:
    for name in {"embed_tokens", "rotary_emb"} & decoder._modules.keys():
        decoder._modules[name].to(device)
