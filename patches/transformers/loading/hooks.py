"""The functions of transformers that we wrap to take part in `from_pretrained`.

The outermost starts an `Attempt`. The others ask for the current one, and do what they always did if there is none.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn
from transformers.quantizers import auto, base

from compat_patches.editor import Editor, Function

from ..._shared.replaced_folder import loading_one_model
from ..._shared.scoped import bound
from .attempt import current_attempt
from .quantizer import PackedQuantizer
from .route import describe_routes, route
from .saving import saving_safely

_KINDS = (".safetensors", ".safetensors.index.json", ".bin", ".bin.index.json")


def install(module: ModuleType, editor: Editor) -> None:
    editor.remark = describe_routes
    editor.wrap("PreTrainedModel.from_pretrained", _choosing_a_route, ("cls", "pretrained_model_name_or_path"))
    editor.wrap("PreTrainedModel.from_pretrained", loading_one_model)
    editor.wrap("PreTrainedModel._load_pretrained_model", _watching_weights)
    editor.wrap("PreTrainedModel.save_pretrained", saving_safely, ("self", "save_directory"))
    for cast in ("half", "float"):
        editor.wrap(f"PreTrainedModel.{cast}", _casting_our_layers, ("self",))
    editor.wrap("_add_variant", _naming_the_weights, ("weights_name",))

    editor.of(base).wrap("HfQuantizer.preprocess_model", _watching_quantizer, ("self", "model"))

    choice = editor.of(auto)
    choice.wrap("AutoHfQuantizer.from_config", _asking_our_quantizer(lambda ours: ours))
    choice.wrap(
        "AutoHfQuantizer.merge_quantization_configs", _asking_our_quantizer(lambda ours: ours.quantization_config)
    )
    if hasattr(auto.AutoHfQuantizer, "supports_quant_method"):  # from transformers 4.49
        choice.wrap("AutoHfQuantizer.supports_quant_method", _asking_our_quantizer(lambda ours: True))


def _choosing_a_route(original: Function) -> Function:
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        name = pretrained_model_name_or_path
        return route(functools.partial(original, cls, name, *args), name, options)

    return from_pretrained


def _watching_weights(original: Function) -> Function:
    def load_pretrained_model(*args: Any, **kwargs: Any) -> Any:
        if (attempt := current_attempt.get()) is None:
            return original(*args, **kwargs)
        return attempt.load_weights(original, bound(original, *args, **kwargs))

    return load_pretrained_model


def _watching_quantizer(original: Function) -> Function:
    def preprocess_model(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if (attempt := current_attempt.get()) is not None:
            attempt.before_quantizer(model)
        return original(self, model, *args, **kwargs)

    return preprocess_model


def _casting_our_layers(original: Function) -> Function:
    """transformers refuses for any quantized model, but not for one that it would have made dense, such as FP8."""

    def cast(self: Any, *args: Any) -> Any:
        is_ours = isinstance(getattr(self, "hf_quantizer", None), PackedQuantizer)
        return (getattr(nn.Module, original.__name__) if is_ours else original)(self, *args)

    return cast


def _naming_the_weights(original: Function) -> Function:
    """transformers passes each file name that it tries through this function."""

    def add_variant(weights_name: str, *args: Any, **kwargs: Any) -> Any:
        quantizer = _our_quantizer()
        if quantizer and any(weights_name.endswith(kind) and quantizer.entry.endswith(kind) for kind in _KINDS):
            return quantizer.entry
        return original(weights_name, *args, **kwargs)

    return add_variant


def _asking_our_quantizer(answer: Callable[[PackedQuantizer], Any]) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def choose(*args: Any, **kwargs: Any) -> Any:
            quantizer = _our_quantizer()
            return original(*args, **kwargs) if quantizer is None else answer(quantizer)

        return choose

    return wrap


def _our_quantizer() -> PackedQuantizer | None:
    attempt = current_attempt.get()
    return attempt.quantizer if attempt else None
