"""What rules a graph out before the model has been run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.settings import active
from ..graphs import capture
from ..graphs.code import ReachableCode
from ..graphs.guard import Uncapturable
from ..graphs.model_state import plain_settings
from ..graphs.reason import WHILE_DECODING
from ..kernels import WeightSpec, triton
from ..layers.binding import BINDING, kernel_dtype, weight_on_our_kernels
from ..layers.known_code import only_computes
from ..layers.moe import has_packed_experts
from ..layers.snapshot import is_borrowed
from ..torch_internals import active_modes
from .frontend import Frontend
from .fusion.delta_rule import input_layers
from .kv_cache import KVCache
from .recurrence import ONE_TOKEN_AT_A_TIME

Modules = Mapping[str, nn.Module]  # by path
_WITHOUT_HOOKS = f"Remove the hook, or keep all weights on the GPU, {WHILE_DECODING}"
_WITHOUT_DROPOUT = "Call `model.eval()` first, or set the dropout to 0. In TRL, pass `disable_dropout=True`."


def check_surroundings() -> None:
    """For what watches every module or every operation, and would miss a replay."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Uncapturable("every module has a hook", f"Remove the global hook {WHILE_DECODING}")
    for mode in active_modes():
        if type(mode).__module__ != "torch.utils._device":  # which only sets the default device
            raise Uncapturable(f"{type(mode).__name__} is watching torch's operations", f"Leave it {WHILE_DECODING}")


def check_modules(modules: Modules) -> list[torch.device]:
    """Returns the model's GPUs. It is quick, for what a user may change from call to call."""
    devices: dict[torch.device, None] = {}
    for path, module in modules.items():
        path = path or "the model"
        if not only_computes(module, with_gradients=False):
            raise Uncapturable(f"{path} has a hook or a `forward` of its own, or is offloaded", _WITHOUT_HOOKS)
        if module.training and isinstance(module, nn.Dropout) and module.p:
            raise Uncapturable(f"{path} is an active dropout", _WITHOUT_DROPOUT)
        for tensor in module._parameters.values():
            if tensor is not None:
                if type(tensor) not in (Tensor, nn.Parameter) and not is_borrowed(module):
                    raise Uncapturable(f"{path} has a {type(tensor).__name__}")
                devices[tensor.device] = None
    for reason in filter(None, map(capture.obstacle, devices)):
        raise Uncapturable(*reason)
    return list(devices)


def check_kernels(modules: Mapping[str, Any], dtype: torch.dtype) -> None:
    """`dtype` is that of the activations."""
    for path, module in modules.items():
        if has_packed_experts(module):
            if reason := getattr(vars(module).get(BINDING), "obstacle", None):
                raise Uncapturable(f"{path} cannot use the grouped kernel: {reason}")
        elif (weight := weight_on_our_kernels(module)) is not None and (own := kernel_dtype(module, dtype)):
            if reason := triton.obstacle(WeightSpec.of(weight), own, active.kernels):
                code = "upstream's kernel" if is_borrowed(module) else "plain torch"
                raise Uncapturable(f"{path} runs on {code}: {reason}", _remedy_for_kernels())
        elif "qweight" in module._buffers or is_borrowed(module):  # it may launch on a stream that no capture sees
            raise Uncapturable(f"{path} runs on upstream's kernel", _remedy_for_kernels())


def _remedy_for_kernels() -> str:
    return "Unset COMPAT_PATCHES_KERNELS." if active.kernels in ("torch", "upstream") else ""


def check_several_tokens(model: nn.Module, modules: Modules, cache: KVCache, frontend: Frontend, fuses: bool) -> None:
    if states := cache.states():
        is_plain = fuses and not torch.is_autocast_enabled() and len({state.device for state in states}) == 1
        if not is_plain or not any(map(input_layers, modules.values())):
            raise Uncapturable(ONE_TOKEN_AT_A_TIME)
    if not frontend.is_causal(model):
        raise Uncapturable("its attention is not causal")


def check_code(modules: Modules, cache_classes: Iterable[type], frontend: Frontend) -> ReachableCode:
    settings = (value for config in frontend.configs(modules.values()) for value in plain_settings(config).values())
    return ReachableCode(modules, list(cache_classes), set(_strings_in(settings)), frontend.packages)


def _strings_in(values: Iterable[object]) -> Iterable[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, (dict, list, tuple)):
            yield from _strings_in(value.values() if isinstance(value, dict) else value)
