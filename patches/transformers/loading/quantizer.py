"""Our loader, as one of transformers' quantizers. transformers still reads the files and places the tensors."""

from __future__ import annotations

from typing import Any

import torch
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

from ..unfused_experts import unfuse_experts
from .checkpoint import Checkpoint
from .checks import check_fit
from .names import names_in_model
from .settings import Settings
from .skeleton import has_packed_experts, pack_layers


class PackedConfig(QuantizationConfigMixin):
    """Saves what was read. transformers' own classes need the old libraries, and drop what they do not know."""

    def __init__(self, **values: Any) -> None:
        vars(self).update(values, quant_method=QuantizationMethod(values["quant_method"]))

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "quant_method": self.quant_method.value}

    def get(self, key: str, default: Any = None) -> Any:
        """transformers takes this for a dictionary when a loaded model's config is passed to it again."""
        return self.to_dict().get(key, default)


class PackedQuantizer(HfQuantizer):
    def __init__(self, settings: Settings, checkpoint: Checkpoint, key_mapping: dict[str, str] | None) -> None:
        # save_pretrained gives the weights' file transformers' name, which auto-gptq tries where none is set.
        renamed = dict.fromkeys({"model_file_base_name"} & settings.values.keys())
        super().__init__(PackedConfig(**{**settings.values, **renamed}), pre_quantized=True)
        self.entry, self._tensors = checkpoint
        self._settings, self._key_mapping = settings, key_mapping
        self._names: dict[str, str] = {}
        self._dtypes: dict[str, torch.dtype] = {}

    @property
    def is_trainable(self) -> bool:
        return True

    def is_serializable(self, safe_serialization: bool | None = None) -> bool:
        return True

    def update_dtype(self, dtype: Any) -> Any:
        return dtype or torch.float16

    update_torch_dtype = update_dtype  # its name before transformers 4.56

    def _convert_model_for_quantization(self, model: Any) -> None:
        """transformers would separate the experts of a few families, whether or not they are packed."""

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if has_packed_experts(self._tensors):
            unfuse_experts(model)
        self._names = names_in_model(model, self._tensors, self._key_mapping)
        pack_layers(model, self._tensors, self._names, self._settings)
        check_fit(model, self._tensors, self._names)
        self._dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}

    def repair(self, model: Any, on_disk: dict[str, Any]) -> None:
        """Call when the tensors are placed, before accelerate takes them over. `on_disk` is its index of the rest."""
        dtype = model.dtype
        for key, name in self._names.items():
            if name in on_disk and "safetensors_file" in on_disk[name]:
                if name.endswith(".scales") or not self._tensors[key].is_floating_point():
                    on_disk[name].pop("dtype", None)  # transformers 4 would have the packed words cast to floats
            elif name.endswith(".scales") and self._tensors[key].dtype != dtype:
                self._restore_scales(model.get_submodule(name.removesuffix(".scales")), self._tensors[key])
        for name, parameter in model.named_parameters():
            # Some releases of transformers 5 do not cast a tensor that they have renamed.
            if parameter.dtype in (torch.float16, torch.bfloat16):
                parameter.data = parameter.data.to(self._dtypes.get(name, parameter.dtype))
        _tie_to_head(model, on_disk)
        self._tensors, self._names, self._dtypes = {}, {}, {}

    @staticmethod
    def _restore_scales(layer: Any, stored: torch.Tensor) -> None:
        """transformers 4 rounds them to the model's dtype, and the kernels take any."""
        if not layer.scales.is_meta:
            layer.scales = stored.to(layer.scales.device, copy=True)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        return model


def _tie_to_head(model: Any, on_disk: dict[str, Any]) -> None:
    """Of two tied tensors, AutoAWQ may have saved the head's. transformers 4 only looks for the embedding's."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    if head is None or not getattr(model.config, "tie_word_embeddings", False):
        return
    embedding = model.get_input_embeddings()
    name = next(f"{path}.weight" for path, module in model.named_modules() if module is embedding)
    if embedding.weight.is_meta and name not in on_disk and not head.is_meta:
        embedding.weight = head
