"""Reads gptq_v2 checkpoints rightly. No back end of auto-gptq can, so their layers run on our kernels."""

from __future__ import annotations

import contextvars
import inspect
from types import ModuleType
from typing import Any

from compat_patches.checkpoints.settings import declared_in, settings_beside
from compat_patches.editor import Editor, Function

from .._shared.hub import source_for
from .._shared.scoped import setting
from .quant_linear import route_to_our_kernels
from .v2_config import V2, declares_v2, is_marked_v2, mark_layers

_loading_v2 = contextvars.ContextVar("loading_v2", default=False)


def run_marked_layers(module: ModuleType, editor: Editor) -> None:
    route_to_our_kernels(editor, module.QuantLinear, lambda layer, x: is_marked_v2(layer))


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
        with setting(_loading_v2, True):
            model = original(*call.args, **call.kwargs)
        model.quantize_config.checkpoint_format = V2
        return model

    return from_quantized


def _is_v2_checkpoint(name: Any, options: dict[str, Any]) -> bool:
    source = source_for(name, options)
    return any(map(declares_v2, [*settings_beside(source).values(), declared_in(source.read_json("config.json"))]))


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
