"""Models that are newer than auto-gptq: Qwen3, the Qwen MoEs, and any MoE as transformers 5 builds it."""

from __future__ import annotations

import functools
import re
import sys
from contextlib import ExitStack
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from torch import nn

from compat_patches.editor import Editor, Function

from .._shared.quantizing.models import moe_blocks, recall_offloaded_weights
from .._shared.scoped import Overlay, setting, substituted
from ..transformers.moe.unfuse import unfuse_experts

# All are laid out as Qwen2 is, but for their experts.
_LAYER_TYPES = {"qwen3": "Qwen3DecoderLayer", "qwen2_moe": "Qwen2MoeDecoderLayer", "qwen3_moe": "Qwen3MoeDecoderLayer"}
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")
_loading: ContextVar[tuple[Any, ExitStack] | None] = ContextVar("loading", default=None)  # its family, and its scope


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
            with ExitStack() as scope, setting(_loading, (cls, scope)):
                unfusing = Overlay(auto, from_config=functools.partial(_with_separate_experts, auto.from_config))
                scope.enter_context(substituted(module, AutoModelForCausalLM=unfusing))
                return original(cls, *args, **kwargs)

        return from_quantized

    editor.wrap("BaseGPTQForCausalLM.from_quantized", loader, ("cls",))
    editor.wrap("BaseGPTQForCausalLM.quantize", _preparing_blocks, ("self",))


def _with_separate_experts(from_config: Function, *args: Any, **kwargs: Any) -> Any:
    model = from_config(*args, **kwargs)
    if loading := _loading.get():
        family, scope = loading
        unfuse_experts(model)
        scope.enter_context(substituted(family, inside_layer_modules=_for_every_expert(family, model)))
    return model


def _preparing_blocks(original: Function) -> Function:
    def quantize(self: Any, *args: Any, **kwargs: Any) -> Any:
        if moe_blocks(self.model):
            recall_offloaded_weights(self.model)
            unfuse_experts(self.model)
            self.inside_layer_modules = _for_every_expert(self, self.model)
        return original(self, *args, **kwargs)

    return quantize


def _for_every_expert(family: Any, model: nn.Module) -> list[list[str]]:
    """The family's groups of layers, with all the experts that this model has. Upstream lists eight for Mixtral.

    None is taken off the list, which another thread may be loading a larger model with. Upstream skips absent ones.
    """
    count = max((len(block.experts) for block in moe_blocks(model).values()), default=1)
    return [
        list(dict.fromkeys([*(_EXPERT_NUMBER.sub(str(n), name) for name in group for n in range(count)), *group]))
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
