"""`inject_fused_attention=True` gives the fused attention only where transformers can still call it."""

from __future__ import annotations

import importlib
import inspect
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function
from compat_patches.engine.messages import warn_once

from .._shared.scoped import bound


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("BaseGPTQForCausalLM.from_quantized", _unfused, ("cls",))


def _unfused(original: Function) -> Function:
    def from_quantized(cls: Any, *args: Any, **kwargs: Any) -> Any:
        call = bound(original, cls, *args, **kwargs)
        if call.arguments["inject_fused_attention"] and cls.fused_attn_module_type and _attention_has_changed():
            call.arguments["inject_fused_attention"] = False
            warn_once(
                "auto-gptq's fused attention cannot run on this transformers, so the unfused model is used. "
                "Pass inject_fused_attention=False to silence this."
            )
        return original(*call.args, **call.kwargs)

    return from_quantized


def _attention_has_changed() -> bool:
    """The fused code asks the rotary embedding for a length. From transformers 4.38 it takes positions."""
    rotary = importlib.import_module("transformers.models.llama.modeling_llama").LlamaRotaryEmbedding
    return "position_ids" in inspect.signature(rotary.forward).parameters
