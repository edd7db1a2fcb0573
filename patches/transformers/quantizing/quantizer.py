"""auto-gptq's solver as one of transformers' quantizers."""

from __future__ import annotations

from typing import Any

from ..base_quantizer import BaseQuantizer
from .calibration_data import batches
from .sequential import quantize_model
from .settings import check_settings, saved_settings


class SolverQuantizer(BaseQuantizer):
    """transformers loads the dense weights as ever, and the work begins once they are in place."""

    def __init__(self, settings: Any) -> None:
        check_settings(settings)
        super().__init__(settings, pre_quantized=False)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """Refuses nothing, since an exception here would leave torch's default dtype changed."""

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
            raise ValueError(f"Cannot quantize {type(model).__name__} with auto-gptq: it is not a decoder of text.")
        settings = self.quantization_config
        blocks = quantize_model(model, batches(settings, model.config), settings)
        self.quantization_config = model.config.quantization_config = saved_settings(settings, blocks)
        return model
