"""Puts LoRA on any AWQ or GPTQ layer. PEFT's class for GPTQ only calls the layer inside, so it serves them all."""

from __future__ import annotations

import warnings
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function
from compat_patches.record import Unrecognised

_OURS = "compat_patches."
_LIBRARIES = (_OURS, "awq.modules.linear.", "auto_gptq.nn_modules.qlinear.")


def accept_layers(module: ModuleType, editor: Editor) -> None:
    adapted_class = getattr(module, "GPTQLoraLinear", None) or getattr(module, "QuantLinear", None)
    if adapted_class is None:
        raise Unrecognised(f"{module.__name__} has no LoRA layer")

    def as_last_resort(original: Function) -> Function:
        def dispatch(target: Any, adapter_name: str, **options: Any) -> Any:
            if type(options.get("gptq_quantization_config")).__module__.startswith(_OURS):
                options["gptq_quantization_config"] = None  # PEFT would ask auto-gptq which of its classes that means
            adapted = original(target, adapter_name, **options)
            if adapted is None and _is_packed(getattr(target, "get_base_layer", lambda: target)()):
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Unsupported layer type")
                    return adapted_class(target, adapter_name, **options)
            return adapted

        return dispatch

    editor.wrap("dispatch_gptq", as_last_resort, ("target", "adapter_name"))


def count_as_linear(module: ModuleType, editor: Editor) -> None:
    """`target_modules="all-linear"` would find only the layers that were left dense."""

    def with_packed_layers(original: Function) -> Function:
        def include(peft_config: Any, model: Any) -> Any:
            wants_all = str(getattr(peft_config, "target_modules", "")).lower() == "all-linear"
            peft_config = original(peft_config, model)
            if wants_all:
                names = {name.partition(".base_layer")[0] for name, layer in model.named_modules() if _is_packed(layer)}
                peft_config.target_modules = {*peft_config.target_modules, *names}
            return peft_config

        return include

    editor.wrap("_maybe_include_all_linear_layers", with_packed_layers, ("peft_config", "model"))


def keep_targets(module: ModuleType, editor: Editor) -> None:
    """PEFT turns the names of experts' layers into those of fused parameters, which a quantized model lacks."""

    def unless_packed(original: Function) -> Function:
        def convert(peft_config: Any, model: Any, *args: Any, **kwargs: Any) -> None:
            if not any(map(_is_packed, model.modules())):
                original(peft_config, model, *args, **kwargs)

        return convert

    editor.wrap("convert_peft_config_for_transformers", unless_packed, ("peft_config", "model"))


def _is_packed(layer: Any) -> bool:
    is_linear = "Linear" in type(layer).__name__  # a router can be packed too
    return is_linear and type(layer).__module__.startswith(_LIBRARIES) and hasattr(layer, "qweight")
