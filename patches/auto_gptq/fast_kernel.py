"""Runs auto-gptq's layers on our kernels, but where a compiled extension was asked for, or would be faster."""

from __future__ import annotations

import inspect
import math
import sys
from types import ModuleType
from typing import Any

from torch import Tensor

from compat_patches.editor import Editor, Function
from compat_patches.record import Unrecognised

from .._shared.kernel_choice import get_buffer, left_to_extension, offer_kernels
from .quant_linear import route_to_our_kernels


def replace_layer(module: ModuleType, editor: Editor) -> None:
    layer_class = getattr(module, "QuantLinear", None)
    if layer_class is None or not hasattr(layer_class, "QUANT_TYPE"):
        raise Unrecognised(f"{module.__name__} has no QuantLinear with a QUANT_TYPE")
    offer_kernels(editor)
    extension_keeps = left_to_extension(editor, _has_extension(module))
    left_to_us = _would_fall_back if layer_class.QUANT_TYPE.startswith("cuda") else _exllama_cannot_run

    def wanted(layer: Any, x: Tensor | None) -> bool:
        return not extension_keeps(get_buffer(layer, "qweight")) or left_to_us(layer, x)

    editor.add("QuantLinear.packed_weight", route_to_our_kernels(editor, layer_class, wanted))
    if layer_class.QUANT_TYPE.startswith("triton") and hasattr(layer_class, "warmup"):
        editor.wrap("QuantLinear.warmup", _nothing_to_tune)


def set_up_without_extension(module: ModuleType, editor: Editor) -> None:
    """`autogptq_post_init` imports the extension for any exllama layer that it finds, so it must find none of ours."""
    offer_kernels(editor)

    def model_post_init(original: Function) -> Function:
        def post_init(model: Any, *args: Any, **kwargs: Any) -> Any:
            hidden = [
                layer
                for layer in model.modules()
                if type(layer).__module__.startswith("auto_gptq.nn_modules.qlinear.qlinear_exllama")
                and not (layer.qweight.is_cuda and _has_extension(sys.modules[type(layer).__module__]))
            ]
            for layer in hidden:
                layer.QUANT_TYPE = None
            try:
                return original(model, *args, **kwargs)
            finally:
                for layer in hidden:
                    del layer.QUANT_TYPE

        return post_init

    editor.wrap("autogptq_post_init", model_post_init, ("model",))


def _has_extension(module: ModuleType) -> bool:
    """Without its extension, an exllama module binds these names to a Python function that raises."""
    entry = getattr(module, "q4_matmul", None) or getattr(module, "gemm_half_q_half", None)
    if entry is not None:
        return not (inspect.isfunction(entry) and entry.__module__ == module.__name__)
    return getattr(module, "autogptq_cuda_256", None) is not None


def _would_fall_back(layer: Any, x: Tensor | None) -> bool:
    """Even with its extension, the CUDA back end uses plain torch for odd widths and for many rows."""
    if not layer.autogptq_cuda_available:
        return True
    return isinstance(x, Tensor) and 0 < layer.kernel_switch_threshold <= math.prod(x.shape[:-1])


def _exllama_cannot_run(layer: Any, x: Tensor | None) -> bool:
    """It cannot before its set-up, which `quantize` leaves out.

    So we want every actual call, and `route_to_our_kernels` leaves exllama the layers that it has set up.
    """
    return x is not None


def _nothing_to_tune(original: Function) -> Function:
    """Upstream's warm-up spends minutes autotuning kernels that no longer run."""
    return lambda *args, **kwargs: None
