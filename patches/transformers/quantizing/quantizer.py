"""Our solver as one of transformers' quantizers."""

from __future__ import annotations

from typing import Any

from compat_patches.engine.messages import warn_once
from compat_patches.passes.prepare import prepare
from compat_patches.quantizing.linears import linear_layers, stacked_weights

from ..._shared.quantizing.refusals import require_finite
from ..base_quantizer import BaseQuantizer
from ..moe.unfuse import unfuse_experts
from .blocks import Blocks, find_blocks
from .calibration_data import batches
from .placement import undispatched
from .sequential import quantize_blocks
from .settings import misfit, recipe_of, saved_settings


class SolverQuantizer(BaseQuantizer):
    """transformers loads the dense weights as ever, and the work begins once they are in place."""

    def __init__(self, settings: Any) -> None:
        if not settings.dataset:
            raise ValueError("Quantizing needs calibration data, and the `dataset` of GPTQConfig is missing or empty.")
        if settings.batch_size < 1:
            raise ValueError(f"batch_size is {settings.batch_size}, but must be at least 1.")
        self._recipe = recipe_of(settings)
        super().__init__(settings, pre_quantized=False)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """Refuses nothing, since an exception here would leave torch's default dtype changed."""

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        settings: Any = self.quantization_config
        blocks = find_blocks(model, settings.block_name_to_quantize)
        data = batches(settings, model.config)
        require_finite(model, "quantize")
        if any(map(stacked_weights, blocks.modules)):
            with undispatched(model, blocks):
                unfuse_experts(model, lambda path: path.startswith(f"{blocks.path}."))
        if listed := settings.modules_in_block_to_quantize:
            _require_layers(blocks, listed)
        elif problem := misfit(settings.group_size, blocks.inputs()):
            warn_once(f"{problem} As it is, the model will load here, but other loaders may refuse it.")
        quantize_blocks(model, blocks, data, self._recipe)
        with undispatched(model, blocks):
            prepare(model)
        self.quantization_config = model.config.quantization_config = saved_settings(settings, blocks)
        return model


def _require_layers(blocks: Blocks, listed: list[list[str]]) -> None:
    """Blocks may differ, so one that has the layer is enough."""
    known = {name for block in blocks.modules for name in linear_layers(block)}
    for name in (name for names in listed for name in names if name not in known):
        raise ValueError(f"modules_in_block_to_quantize names {name}, and no block has such a linear layer.")
