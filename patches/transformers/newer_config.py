"""Lets transformers 4 read the config of a quantized model that 5 has saved."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function

from .._shared.quantizing.saved_config import add_older_names


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("PretrainedConfig.from_dict", _translating, ("cls", "config_dict"))


def _translating(original: Function) -> Function:
    def from_dict(cls: type, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        quantization = config_dict.get("quantization_config")
        if isinstance(quantization, dict) and quantization:
            config_dict = dict(config_dict)
            add_older_names(config_dict)
        elif quantization is None:  # 4 fails on a null one, which 5 takes for none
            config_dict.pop("quantization_config", None)
        return original(cls, config_dict, **kwargs)

    return from_dict
