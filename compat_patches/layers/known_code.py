"""Tells the modules that only do what their class is known to do from those that someone has changed.

What this package knows of the insides of transformers and accelerate is here.
"""

from __future__ import annotations

import functools
from types import FunctionType, MethodType
from typing import Any

from torch import nn

_OURS = __name__.partition(".")[0]
_ACTIVATIONS = ("torch.nn.modules.activation", "transformers.activations")  # the modules that define them
_TORCH_FUNCTIONS = ("torch", "torch.nn.functional", "torch._C._nn")
_SILU = ("SiLU", "SiLUActivation")
_IDLE_HOOKS = "transformers.utils.output_capturing"  # once asked for hidden states, it leaves hooks that do nothing


def only_computes(module: nn.Module, with_gradients: bool = True) -> bool:
    """Whether a call of the module does nothing but run its class's `forward`.

    Over several GPUs, accelerate hooks every module just to move its input. That does not count.
    """
    hooks = [*module._forward_pre_hooks.values()]
    hooks += module._forward_hooks.values() if with_gradients else hooks_for_inference(module._forward_hooks)
    if any(getattr(hook, "__module__", None) != _IDLE_HOOKS for hook in hooks):
        return False
    attributes, own = vars(module), MethodType(type(module).forward, module)  # which removing a wrapper leaves
    if "_hf_hook" in attributes:
        hook = attributes["_hf_hook"]
        is_move = type(hook).__name__ == "AlignDevicesHook" and not hook.offload
        return is_move and isinstance(attributes.get("forward"), functools.partial)
    return bool(attributes.get("forward", own) == own) and attributes.get("_compiled_call_impl") is None


def hooks_for_inference(hooks: dict[int, Any]) -> list[Any]:
    """Without those that only make an output require a gradient, as PEFT, TRL and many scripts give the embedding."""

    def asking_for_a_gradient(module, input, output):  # type: ignore[no-untyped-def]
        output.requires_grad_(True)

    def essence(hook: object) -> object:
        code = hook.__code__ if isinstance(hook, FunctionType) else None
        return code and (code.co_code, code.co_names, code.co_consts)

    return [hook for hook in hooks.values() if essence(hook) != essence(asking_for_a_gradient)] if hooks else []


def has_global_hooks() -> bool:
    """Whether torch runs a hook for every module."""
    torchs = nn.modules.module
    forward = torchs._global_forward_hooks or torchs._global_forward_pre_hooks
    return bool(forward or torchs._global_backward_hooks or torchs._global_backward_pre_hooks)


def is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate puts the checkpoint's tensors into the module for each call."""
    return "_hf_hook" in module.__dict__ and _offloads(module._hf_hook)


def runs_own_code(module: nn.Module, mark: str) -> bool:
    """Whether its class is ours or has been given `mark` by a patch, and its `forward` is the one that it had then.

    A subclass does not inherit that.
    """
    kind = type(module)
    return (_is_ours(kind.__module__) or mark in vars(kind)) and _has_own_forward(module)


def is_known_activation(act_fn: Any) -> bool:
    """Whether it is one of torch's or transformers', unchanged."""
    if isinstance(act_fn, nn.Module):
        return type(act_fn).__module__ in _ACTIVATIONS and _has_own_forward(act_fn)
    return getattr(act_fn, "__module__", None) in _TORCH_FUNCTIONS and not hasattr(act_fn, "__wrapped__")


def is_known_function(function: Any) -> bool:
    """Whether a function, a method or a partial of one was written in torch, in transformers or here."""
    function = getattr(function, "func", function)
    home = getattr(getattr(function, "__func__", function), "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] in ("torch", "transformers", _OURS)


def is_silu(act_fn: Any) -> bool:
    """For a known activation."""
    return type(act_fn).__name__ in _SILU or act_fn is nn.functional.silu


def _has_own_forward(module: nn.Module) -> bool:
    """A function's globals tell where it was written, whatever `functools.wraps` has made it say."""
    kind = type(module)
    forward = getattr(vars(module).get("_old_forward"), "__func__", kind.forward)  # accelerate calls what it found
    home = getattr(forward, "__globals__", {}).get("__name__", "")
    return kind.__call__ is nn.Module.__call__ and (home == kind.__module__ or _is_ours(home))


def _is_ours(module_name: str) -> bool:
    return module_name.partition(".")[0] == _OURS


def _offloads(hook: object) -> bool:
    """accelerate's `SequentialHook` holds several others."""
    return bool(getattr(hook, "offload", False)) or any(map(_offloads, getattr(hook, "hooks", ())))
