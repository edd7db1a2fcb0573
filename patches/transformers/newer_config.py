"""Lets an older transformers read the config of a quantized model that a newer one has saved."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function
from compat_patches.engine.versions import is_at_least

from .._shared.quantizing.saved_config import add_older_names


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("PretrainedConfig.from_dict", _translating, ("cls", "config_dict"))


def _translating(original: Function) -> Function:
    lacks_newer_names = not is_at_least("transformers", "5.1")

    def from_dict(cls: type, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        quantization = config_dict.get("quantization_config")
        if isinstance(quantization, dict) and quantization and lacks_newer_names:
            config_dict = dict(config_dict)
            add_older_names(config_dict)
        elif quantization is None:  # these releases fail on a null one, which later ones take for none
            config_dict.pop("quantization_config", None)
        return original(cls, config_dict, **kwargs)

    return from_dict
