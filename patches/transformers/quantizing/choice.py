"""Chooses who quantizes a dense model: our solver, unless upstream's layers are wanted and its solver can run."""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from compat_patches.editor import Editor, Function
from compat_patches.engine.messages import note, summary_of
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
        if not is_dense or getattr(settings, "quant_method", None) != "gptq":
            return original(cls, quantization_config, *args, **kwargs)
        from ..loading.upstream import wish_for_upstream  # only now, since these import the module that is patched
        from .quantizer import SolverQuantizer
        from .settings import obstacle

        if wish_for_upstream("gptq", {}, {"quantization_config": settings}) or obstacle(settings):
            try:
                _require_upstream_solver(settings)
                quantizer = original(cls, quantization_config, *args, **kwargs)
                quantizer.validate_environment()
            except Exception as error:  # a library that does not fit its neighbours fails in any way
                note("quantizer", f"our solver quantizes, because transformers' cannot ({summary_of(error)})")
            else:
                return quantizer
        return SolverQuantizer(settings)

    return from_config


def _require_upstream_solver(settings: Any) -> None:
    # For auto-gptq, optimum needs a GPU, and decoder layers that return tuples.
    is_recent = is_at_least("transformers", "4.53") or is_at_least("optimum", "2.1")
    if not is_recent and find_spec("auto_gptq") and torch.cuda.is_available():
        return
    back_ends = importlib.import_module("gptqmodel").BACKEND
    driver = importlib.import_module("optimum.gptq.quantizer")
    if not hasattr(driver, "gptqmodel_version"):
        raise ImportError("this release of optimum does not use gptqmodel")
    # optimum would meet this only after the long work.
    if settings.desc_act and "EXLLAMA_V1" in driver.GPTQQuantizer.post_init_model.__code__.co_names:
        back_ends.EXLLAMA_V1  # noqa: B018
