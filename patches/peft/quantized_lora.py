"""LoRA on the layers that a compiled extension runs. PEFT's class for GPTQ only calls the layer inside, so it fits all.

Every other packed layer is an `nn.Linear` by the time PEFT looks at it: see adapters.py.
"""

from __future__ import annotations

import warnings
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function
from compat_patches.record import Unrecognised

_LIBRARIES = ("awq.modules.linear.", "auto_gptq.nn_modules.qlinear.", "gptqmodel.nn_modules.qlinear.")


def accept_layers(module: ModuleType, editor: Editor) -> None:
    adapted_class = getattr(module, "GPTQLoraLinear", None) or getattr(module, "QuantLinear", None)
    if adapted_class is None:
        raise Unrecognised(f"{module.__name__} has no LoRA layer")

    def as_last_resort(original: Function) -> Function:
        def dispatch(target: Any, adapter_name: str, **options: Any) -> Any:
            adapted = original(target, adapter_name, **options)
            if adapted is None and _is_upstreams(getattr(target, "get_base_layer", lambda: target)()):
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Unsupported layer type")
                    return adapted_class(target, adapter_name, **options)
            return adapted

        return dispatch

    editor.wrap("dispatch_gptq", as_last_resort, ("target", "adapter_name"))


def count_as_linear(editor: Editor) -> None:
    """`target_modules="all-linear"` would find only the layers that were left dense."""

    def with_packed_layers(original: Function) -> Function:
        def include(peft_config: Any, model: Any) -> Any:
            wants_all = str(getattr(peft_config, "target_modules", "")).lower() == "all-linear"
            peft_config = original(peft_config, model)
            if wants_all:
                head = getattr(model, "get_output_embeddings", lambda: None)()
                layers = [name for name, layer in model.named_modules() if _is_upstreams(layer) and layer is not head]
                names = {name.partition(".base_layer")[0] for name in layers}
                peft_config.target_modules = {*peft_config.target_modules, *names}
            return peft_config

        return include

    editor.wrap("_maybe_include_all_linear_layers", with_packed_layers, ("peft_config", "model"))


def _is_upstreams(layer: Any) -> bool:
    return type(layer).__module__.startswith(_LIBRARIES) and hasattr(layer, "qweight")
