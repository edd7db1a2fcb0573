"""Our loader, as one of transformers' quantizers. transformers still reads the files and places the tensors."""

from __future__ import annotations

import re
from typing import Any

import torch
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

from compat_patches.checkpoints.build import pack_layers
from compat_patches.checkpoints.checks import check_fit
from compat_patches.checkpoints.dialects import Scheme
from compat_patches.checkpoints.files import Checkpoint

from ..._shared.unfuse import unfuse_experts
from .names import names_in_model
from .release import release
from .upstream import LoadOutcome, is_at_least

_IN_AN_EXPERT = re.compile(r"experts\.\d+\.\w+$")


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
    """The model keeps it, and a pickle of the model names it. So it lets go of the checkpoint when the load ends."""

    _may_compile = True

    def __init__(self, scheme: Scheme, checkpoint: Checkpoint, key_mapping: dict[str, str] | None) -> None:
        # save_pretrained gives the weights' file transformers' name, which auto-gptq tries where none is set.
        renamed = dict.fromkeys({"model_file_base_name"} & scheme.values.keys())
        super().__init__(PackedConfig(**{**scheme.values, **renamed}), pre_quantized=True)
        self.entry, self._scheme, self._checkpoint, self._key_mapping = (
            checkpoint.entry,
            scheme,
            checkpoint,
            key_mapping,
        )

    @property
    def is_compileable(self) -> bool:
        """Whether `generate` may compile the model when its cache is static."""
        return self._may_compile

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
        checkpoint = self._checkpoint
        has_experts = any(map(_IN_AN_EXPERT.search, checkpoint.packed_layers()))
        if has_experts:
            unfuse_experts(model)
        # Earlier releases forbid a break in the graph, as experts cause, and compile Gemma without being asked.
        is_hybrid = getattr(model.config, "cache_implementation", None) == "hybrid"
        self._may_compile = is_at_least("transformers", "4.56") or not (has_experts or is_hybrid)
        names = names_in_model(model, checkpoint.tensors, self._key_mapping)
        for path in pack_layers(model, checkpoint.tensors, names, self._scheme):
            parent = model.get_submodule(path.rpartition(".")[0])
            model.get_submodule(path)._is_hf_initialized = True
            # Some families initialise a layer's `weight` from its parent.
            parent._is_hf_initialized = not parent._non_persistent_buffers_set
        check_fit(model, checkpoint, names)
        self._stored = {name: checkpoint.tensors[key] for key, name in names.items()}
        self._planned_dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}

    def finish(self, model: Any, outcome: LoadOutcome) -> None:
        """Call when the tensors are placed, before accelerate takes them over."""
        release.correct_dtypes(model, self._stored, self._planned_dtypes, outcome)
        _tie_to_head(model, outcome.on_disk)
        del self._scheme, self._checkpoint, self._stored, self._planned_dtypes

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
