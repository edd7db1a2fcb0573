"""Lets AutoAWQ quantize and load MoE models: separate experts, a router left dense, and data for idle experts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from compat_patches.editor import Editor, Function

from .._shared.quantizing.models import moe_blocks, recall_offloaded_weights
from .._shared.scoped import bound, substituted
from ..transformers.moe.unfuse import unfuse_experts
from .cpu import refuse_without_backup

_TOKENS_FOR_AN_IDLE_EXPERT = 512  # as many as the clipping search samples


def separate(module: ModuleType, editor: Editor) -> None:
    editor.wrap("BaseAWQForCausalLM.quantize", _preparing_blocks, ("self", "tokenizer", "quant_config"))
    editor.wrap("BaseAWQForCausalLM._load_quantized_modules", _unfusing_first, ("self", "model"))


def feed_idle(module: ModuleType, editor: Editor) -> None:
    editor.wrap("AwqQuantizer._get_input_feat", _with_data_for_idle_experts, ("self", "layer"))
    refuse_without_backup(module, editor)


def _preparing_blocks(original: Function) -> Function:
    def quantize(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = bound(original, self, *args, **kwargs)
        if moe_blocks(self.model):
            recall_offloaded_weights(self.model)
            unfuse_experts(self.model)
            settings = dict(call.arguments["quant_config"] or {})
            dense = list(settings.get("modules_to_not_convert") or ())
            dense += [name for name in _routers(self.get_model_layers(self.model)) if name not in dense]
            call.arguments["quant_config"] = {**settings, "modules_to_not_convert": dense or None}
        return original(*call.args, **call.kwargs)

    return quantize


def _routers(layers: nn.ModuleList) -> list[str]:
    """A router is an `nn.Linear` to transformers 4 only, so the config must name it for both to agree that it is dense.

    Such a name matches by substring. One that would take a dense layer's `mlp.gate_proj` with it is left out.
    """
    routers = {f"{name}.gate" for layer in layers for name in moe_blocks(layer)}
    names = {name for layer in layers for name, _ in layer.named_modules()}
    return sorted(router for router in routers if f"{router}_proj" not in names)


def _unfusing_first(original: Function) -> Function:
    def load_quantized_modules(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        unfuse_experts(model)
        return original(self, model, *args, **kwargs)

    return load_quantized_modules


def _with_data_for_idle_experts(original: Function) -> Function:
    def get_input_feat(self: Any, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run_layer = self._module_forward

        def run_layer_and_idle_experts(*arguments: Any) -> Any:  # while upstream's hooks are listening
            with ExitStack() as blocks:
                for block in moe_blocks(layer).values():
                    blocks.enter_context(_calling_idle_experts(block))
                return run_layer(*arguments)

        with substituted(self, _module_forward=run_layer_and_idle_experts):
            return original(self, layer, *args, **kwargs)

    return get_input_feat


@contextmanager
def _calling_idle_experts(block: Any) -> Iterator[None]:
    """On leaving, gives a sample of the block's tokens to each expert that the router has given none."""
    idle = list(block.experts)
    samples: list[Tensor] = []

    def note_expert(expert: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].numel() and expert in idle:
            idle.remove(expert)

    def note_tokens(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if not samples:
            tokens = inputs[0].flatten(0, -2)
            samples.append(tokens[:: max(1, len(tokens) // _TOKENS_FOR_AN_IDLE_EXPERT)].clone())

    with ExitStack() as hooks:
        hooks.enter_context(block.register_forward_pre_hook(note_tokens))
        for expert in block.experts:
            hooks.enter_context(expert.register_forward_pre_hook(note_expert))
        yield
    for expert in idle:
        expert(samples[0])
