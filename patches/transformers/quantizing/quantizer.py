"""Takes the place of transformers' GPTQ quantizer for a dense model, unless that one can do the job."""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from transformers import GPTQConfig
from transformers.quantizers.base import HfQuantizer

from compat_patches.editor import Editor, Function
from compat_patches.engine.messages import note

from ..._shared.scoped import bound
from ..loading.upstream import is_at_least
from .calibration_data import batches
from .sequential import quantize_model
from .settings import check_settings, saved_settings


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("AutoHfQuantizer.from_config", _choosing_who_quantizes, ("cls", "quantization_config"))


class SolverQuantizer(HfQuantizer):
    """transformers loads the dense weights as ever, and the work begins once they are in place."""

    @property
    def is_trainable(self) -> bool:
        return True

    def is_serializable(self, safe_serialization: bool | None = None) -> bool:
        return True

    def update_dtype(self, dtype: Any) -> Any:
        return dtype or torch.float16

    update_torch_dtype = update_dtype  # its name before transformers 4.56

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
            raise ValueError(f"Cannot quantize {type(model).__name__} with auto-gptq: it is not a decoder of text.")
        with torch.device("cpu"):  # transformers is building the model on the meta device
            self._batches = batches(self.quantization_config, model.config)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        blocks = quantize_model(model, vars(self).pop("_batches"), self.quantization_config)
        self.quantization_config = model.config.quantization_config = saved_settings(self.quantization_config, blocks)
        return model


def _choosing_who_quantizes(original: Function) -> Function:
    def from_config(cls: type, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        settings = quantization_config
        is_dense = not bound(original, cls, settings, *args, **kwargs).kwargs.get("pre_quantized", True)
        if is_dense and isinstance(settings, dict) and settings.get("quant_method") == "gptq":
            settings = GPTQConfig.from_dict(settings)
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


def _with_auto_gptq(settings: Any, gptqmodel_fault: str) -> SolverQuantizer:
    try:
        importlib.import_module("auto_gptq.quantization")
    except Exception as error:
        raise ImportError(
            "Quantizing with GPTQConfig needs gptqmodel with optimum (`pip install gptqmodel optimum`), or auto-gptq "
            f"(`pip install auto-gptq`). gptqmodel cannot serve ({gptqmodel_fault}), "
            f"and nor can auto-gptq ({type(error).__name__}: {error})."
        ) from error
    check_settings(settings)
    note("quantizer", f"auto-gptq's solver quantizes, because gptqmodel cannot serve ({gptqmodel_fault})")
    return SolverQuantizer(settings, pre_quantized=False)  # type: ignore[no-untyped-call]
