"""Reads gptq_v2 checkpoints rightly. No back end of auto-gptq can, so their layers run on our kernels."""

from __future__ import annotations

import contextvars
import inspect
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function
from compat_patches.kernels import dispatch

from .serving import serve
from .v2_config import V2, declares_v2, is_marked_v2, mark_layers

_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token", "use_auth_token")
_loading_v2 = contextvars.ContextVar("loading_v2", default=False)


def serve_marked_layers(module: ModuleType, editor: Editor) -> None:
    dispatch.allow_triton(editor.kernels != "torch")
    serve(editor, module.QuantLinear, lambda layer, x: is_marked_v2(layer))


def mark_in_from_quantized(module: ModuleType, editor: Editor) -> None:
    editor.wrap("BaseGPTQForCausalLM.from_quantized", _noticing_v2, ("cls", "model_name_or_path"))
    editor.wrap("BaseQuantizeConfig.to_dict", _saving_format)
    editor.wrap("make_quant", _marking_layers, ("module",))


def _noticing_v2(original: Function) -> Function:
    def from_quantized(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        if not _is_v2_checkpoint(call.arguments["model_name_or_path"], kwargs):
            return original(*args, **kwargs)
        # The fused modules have kernels and layers of their own, which know nothing of the mark.
        call.arguments.update(inject_fused_attention=False, inject_fused_mlp=False)
        token = _loading_v2.set(True)
        try:
            model = original(*call.args, **call.kwargs)
        finally:
            _loading_v2.reset(token)
        model.quantize_config.checkpoint_format = V2
        return model

    return from_quantized


def _is_v2_checkpoint(name_or_path: Any, options: dict[str, Any]) -> bool:
    cached_file = sys.modules["transformers.utils.hub"].cached_file
    hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
    for name in ("quantize_config.json", "quant_config.json", "config.json"):
        path = cached_file(
            name_or_path,
            name,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **hub_options,
        )
        settings = json.loads(Path(path).read_bytes()) if path else {}
        if declares_v2(settings.get("quantization_config", settings)):
            return True
    return False


def _marking_layers(original: Function) -> Function:
    def make_quant(module: Any, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if _loading_v2.get():
            mark_layers(module)

    return make_quant


def _saving_format(original: Function) -> Function:
    def to_dict(self: Any) -> Any:
        return {**original(self), "checkpoint_format": V2} if is_marked_v2(self) else original(self)

    return to_dict
