"""`from_pretrained(..., load_in_4bit=True)`, with the meaning that it has in transformers 4."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function

_SWITCHES = ("load_in_4bit", "load_in_8bit")
_SETTINGS = (
    *("bnb_4bit_compute_dtype", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage"),
    *("llm_int8_threshold", "llm_int8_skip_modules", "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight"),
)


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("PreTrainedModel.from_pretrained", _with_keywords, ("cls", "pretrained_model_name_or_path"))


def _with_keywords(original: Function) -> Function:
    def from_pretrained(*args: Any, **options: Any) -> Any:
        if asked := [name for name in _SWITCHES if options.pop(name, False)]:
            from transformers import BitsAndBytesConfig

            if options.get("quantization_config") is not None:
                raise ValueError(f"Pass either {asked[0]} or quantization_config, not both.")
            settings = {name: options.pop(name) for name in _SETTINGS if name in options}
            settings.update(dict.fromkeys(asked, True))
            options["quantization_config"] = BitsAndBytesConfig(**settings)  # type: ignore[no-untyped-call]
        return original(*args, **options)

    return from_pretrained
