"""Chooses who quantizes a dense model: transformers' own quantizer if it can, and else ours."""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from compat_patches.editor import Editor, Function
from compat_patches.engine.messages import note
from compat_patches.engine.versions import is_at_least

from ..._shared.scoped import bound


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("AutoHfQuantizer.from_config", _choosing_who_quantizes, ("cls", "quantization_config"))


def _choosing_who_quantizes(original: Function) -> Function:
    def from_config(cls: type, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        settings = quantization_config
        is_dense = not bound(original, cls, settings, *args, **kwargs).kwargs.get("pre_quantized", True)
        if is_dense and isinstance(settings, dict) and settings.get("quant_method") == "gptq":
            settings = importlib.import_module("transformers").GPTQConfig.from_dict(settings)
        if not is_dense or getattr(settings, "quant_method", None) != "gptq" or _optimum_drives_auto_gptq():
            return original(cls, quantization_config, *args, **kwargs)
        try:
            _require_gptqmodel(settings)
            quantizer = original(cls, quantization_config, *args, **kwargs)
            quantizer.validate_environment()
        except Exception as error:  # a library that does not fit its neighbours fails in any way
            return _with_auto_gptq(settings, f"{type(error).__name__}: {error}")
        return quantizer

    return from_config


def _optimum_drives_auto_gptq() -> bool:
    """It needs a GPU, and decoder layers that return tuples."""
    is_recent = is_at_least("transformers", "4.53") or is_at_least("optimum", "2.1")
    return not is_recent and all(map(find_spec, ("optimum", "auto_gptq"))) and torch.cuda.is_available()


def _require_gptqmodel(settings: Any) -> None:
    back_ends = importlib.import_module("gptqmodel").BACKEND
    driver = importlib.import_module("optimum.gptq.quantizer")
    if not hasattr(driver, "gptqmodel_version"):
        raise ImportError("this release of optimum does not use it")
    # optimum would meet this only after the long work.
    if settings.desc_act and "EXLLAMA_V1" in driver.GPTQQuantizer.post_init_model.__code__.co_names:
        back_ends.EXLLAMA_V1  # noqa: B018


def _with_auto_gptq(settings: Any, gptqmodel_fault: str) -> Any:
    try:
        importlib.import_module("auto_gptq.quantization")
    except Exception as error:
        raise ImportError(
            "Quantizing with GPTQConfig needs gptqmodel with optimum (`pip install gptqmodel optimum`), or auto-gptq "
            f"(`pip install auto-gptq`). gptqmodel cannot serve ({gptqmodel_fault}), "
            f"and nor can auto-gptq ({type(error).__name__}: {error})."
        ) from error
    from .quantizer import SolverQuantizer  # which needs accelerate, as auto-gptq does

    note("quantizer", f"auto-gptq's solver quantizes, because gptqmodel cannot serve ({gptqmodel_fault})")
    return SolverQuantizer(settings)
