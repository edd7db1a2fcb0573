"""Models that are newer than auto-gptq: Qwen3, the Qwen MoEs, and any MoE as transformers 5 builds it."""

from __future__ import annotations

import functools
import re
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch import nn

from compat_patches.editor import Editor, Function

from ..quantizing.models import moe_blocks, recall_offloaded_weights
from ..scoped import Overlay, substituted
from ..transformers.unfused_experts import unfuse_experts

# All are laid out as Qwen2 is, but for their experts.
_LAYER_TYPES = {"qwen3": "Qwen3DecoderLayer", "qwen2_moe": "Qwen2MoeDecoderLayer", "qwen3_moe": "Qwen3MoeDecoderLayer"}
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


def register(module: ModuleType, editor: Editor) -> None:
    """For the call only, because scripts add their own models to upstream's list and table."""

    def loader(original: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            known = module.GPTQ_CAUSAL_LM_MODEL_MAP
            with ExitStack() as scope:
                classes = {name: _model_class(name, module.Qwen2GPTQForCausalLM) for name in _LAYER_TYPES}
                scope.enter_context(substituted(module, GPTQ_CAUSAL_LM_MODEL_MAP={**classes, **known}))
                for reader in (sys.modules["auto_gptq.modeling._base"], sys.modules["auto_gptq.modeling._utils"]):
                    scope.enter_context(substituted(reader, SUPPORTED_MODELS=[*reader.SUPPORTED_MODELS, *classes]))
                return original(*args, **kwargs)

        return load

    editor.wrap("AutoGPTQForCausalLM.from_pretrained", loader)
    editor.wrap("AutoGPTQForCausalLM.from_quantized", loader)


def separate_experts(module: ModuleType, editor: Editor) -> None:
    def loader(original: Function) -> Function:
        def from_quantized(cls: Any, *args: Any, **kwargs: Any) -> Any:
            auto = module.AutoModelForCausalLM

            def from_config(*args: Any, **kwargs: Any) -> Any:
                model = auto.from_config(*args, **kwargs)
                unfuse_experts(model)
                scope.enter_context(substituted(cls, inside_layer_modules=_for_every_expert(cls, model)))
                return model

            with ExitStack() as scope, substituted(module, AutoModelForCausalLM=Overlay(auto, from_config=from_config)):
                return original(cls, *args, **kwargs)

        return from_quantized

    editor.wrap("BaseGPTQForCausalLM.from_quantized", loader, ("cls",))
    editor.wrap("BaseGPTQForCausalLM.quantize", _preparing_blocks, ("self",))


def _preparing_blocks(original: Function) -> Function:
    def quantize(self: Any, *args: Any, **kwargs: Any) -> Any:
        if moe_blocks(self.model):
            recall_offloaded_weights(self.model)
            unfuse_experts(self.model)
            self.inside_layer_modules = _for_every_expert(self, self.model)
        return original(self, *args, **kwargs)

    return quantize


def _for_every_expert(family: Any, model: nn.Module) -> list[list[str]]:
    """The family's groups of layers, with as many experts as this model has. Upstream lists eight for Mixtral."""
    count = max((len(block.experts) for block in moe_blocks(model).values()), default=1)
    return [
        list(dict.fromkeys(_EXPERT_NUMBER.sub(str(number), name) for name in group for number in range(count)))
        if any(map(_EXPERT_NUMBER.search, group))
        else group
        for group in family.inside_layer_modules
    ]


@functools.cache
def _model_class(model_type: str, qwen2: Any) -> type:
    owners = ("mlp", "mlp.shared_expert", "mlp.experts.0") if model_type.endswith("_moe") else ("mlp",)
    groups = [
        list(dict.fromkeys(name.replace("mlp", owner) for owner in owners for name in group))
        for group in qwen2.inside_layer_modules
    ]
    layer_type = _LAYER_TYPES[model_type]
    name = layer_type.replace("DecoderLayer", "GPTQForCausalLM")
    return type(name, (qwen2,), {"layer_type": layer_type, "inside_layer_modules": groups})
