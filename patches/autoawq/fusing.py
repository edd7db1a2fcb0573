"""`fuse_layers=True`, the default, gives the fused model only where that can run and is right."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

from compat_patches.editor import Editor, Function
from compat_patches.engine.messages import warn_once
from compat_patches.layers.experts import Experts

from .._shared.scoped import Overlay, bound, setting, substituted

_fuse_in_this_call: ContextVar[Callable[[Any], None]] = ContextVar("fuse")


def install(module: ModuleType, editor: Editor) -> None:
    def loader(original: Function) -> Function:
        def from_quantized(cls: Any, *args: Any, **kwargs: Any) -> Any:
            # If another thread is loading this family too, its substitute is in place, and names upstream's function.
            call, fuse = bound(original, cls, *args, **kwargs), getattr(cls.fuse_layers, "upstream", cls.fuse_layers)
            if not call.arguments["fuse_layers"] or fuse is module.BaseAWQForCausalLM.fuse_layers:
                return original(cls, *args, **kwargs)

            def fuse_if_right(model: Any) -> None:
                obstacle = _obstacle(model)
                if obstacle:
                    _announce(obstacle)
                    return
                theta = _rope(model.config).get("rope_theta")  # transformers 5 has it nowhere else
                with substituted(model, config=Overlay(model.config, rope_theta=theta) if theta else model.config):
                    fuse(model)
                _unfuse_on_padding(model, lambda: _load_unfused(original, call, model))

            def fuse_layers(model: Any) -> None:
                _fuse_in_this_call.get(fuse)(model)

            vars(fuse_layers)["upstream"] = fuse
            with setting(_fuse_in_this_call, fuse_if_right), substituted(cls, fuse_layers=staticmethod(fuse_layers)):
                return original(cls, *args, **kwargs)

        return from_quantized

    editor.wrap("BaseAWQForCausalLM.from_quantized", loader)


def _obstacle(model: Any) -> str | None:
    config = getattr(model.config, "text_config", model.config)
    rope, window = _rope(config), getattr(config, "sliding_window", None)
    norm, attention = sys.modules["awq.modules.fused.norm"], sys.modules["awq.modules.fused.attn"]
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        return "ignores rope_scaling"
    if window and getattr(config, "use_sliding_window", True) and window < model.config.max_seq_len:
        return "ignores the sliding window"
    if not (norm.AWQ_INSTALLED or getattr(norm, "IPEX_INSTALLED", False)):
        return "needs the compiled extension awq_ext"
    if not getattr(attention, "FA_INSTALLED", True):
        return "needs flash-attn"
    if any(parameter.is_meta for parameter in model.parameters()):
        return "cannot be offloaded"
    if any(isinstance(block, Experts) for block in model.modules()):
        return "cannot use the MoE routers of transformers 5"
    return None


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def _announce(obstacle: str) -> None:
    warn_once(
        f"AutoAWQ's fused model {obstacle}, so the unfused model is used. Pass fuse_layers=False to silence this."
    )


def _unfuse_on_padding(model: Any, load_unfused: Callable[[], Any]) -> None:
    """Padding shows only in a call. Fusing discards the layers that it joins, so they are then read again."""

    def before_forward(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tokens = args[0] if args else kwargs.get("input_ids")
        mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
        decoding = tokens is not None and tokens.shape[-1] == 1  # the prompt's mask has been seen
        if decoding or not isinstance(mask, torch.Tensor) or mask.dim() != 2 or mask.all():
            return
        _announce("ignores padding")
        with torch.inference_mode(False):
            unfused = load_unfused()
        model._modules.update(unfused._modules)
        vars(model)["_scratch_owner"] = unfused  # ExLlama's layers point into memory that their model holds
        hook.remove()

    hook = model.register_forward_pre_hook(before_forward, with_kwargs=True)


def _load_unfused(from_quantized: Function, call: inspect.BoundArguments, fused: Any) -> Any:
    call.arguments.update(fuse_layers=False, device_map=getattr(fused, "hf_device_map", {"": fused.device}))
    return from_quantized(*call.args, **call.kwargs).model
