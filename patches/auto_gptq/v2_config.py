"""Recognises `checkpoint_format: gptq_v2`, and carries it through transformers' loader to auto-gptq's layers.

The zero points stay as the checkpoint has them and the layers are marked, so saving gives back
what was loaded. Every user of transformers imports these modules, so this file imports no torch.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function

V2 = "gptq_v2"


def declares_v2(settings: Mapping[str, Any]) -> bool:
    return any(str(settings.get(key)).strip().lower() == V2 for key in ("checkpoint_format", "format"))


def is_marked_v2(layer: Any) -> bool:
    return bool(layer.__dict__.get("checkpoint_format") == V2)


def mark_layers(model: Any) -> None:
    for layer in model.modules():
        if type(layer).__module__.startswith("auto_gptq.nn_modules.qlinear."):
            layer.checkpoint_format = V2


def keep_format(module: ModuleType, editor: Editor) -> None:
    def config_init(original: Function) -> Function:
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if declares_v2(kwargs) and not {"checkpoint_format", "format"} & vars(self).keys():
                self.checkpoint_format = V2

        return init

    editor.wrap("GPTQConfig.__init__", config_init)


def mark_in_from_pretrained(module: ModuleType, editor: Editor) -> None:
    def before_loading(original: Function) -> Function:
        def process(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(self, model, *args, **kwargs)
            if self.pre_quantized and declares_v2(vars(self.quantization_config)):
                mark_layers(model)
            return result

        return process

    editor.wrap("GptqHfQuantizer._process_model_before_weight_loading", before_loading, ("self", "model"))
