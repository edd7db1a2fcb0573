"""accelerate's hook for CPU offload asks a module for its first parameter, and a rotary embedding has none."""

from __future__ import annotations

import importlib
import inspect
from types import ModuleType
from typing import Any

from torch import nn

from compat_patches.editor import Editor, Function
from compat_patches.record import NotNeeded

from .._shared.quantizing.models import recall_offloaded_weights


def in_dispatch(module: ModuleType, editor: Editor) -> None:
    _require_fault()
    editor.wrap("simple_dispatch_model", _dispatching, ("model", "device_map"))


def in_quantize(module: ModuleType, editor: Editor) -> None:
    _require_fault()
    editor.wrap("BaseGPTQForCausalLM.quantize", _quantizing, ("self",))


def _require_fault() -> None:
    hook = importlib.import_module("accelerate.hooks").CpuOffload
    if "parameters" not in inspect.unwrap(hook.pre_forward).__code__.co_names:
        raise NotNeeded("this accelerate offloads a module that has no parameters")


def _dispatching(original: Function) -> Function:
    return lambda model, device_map: original(model, _offloading_only_weights(model, device_map))


def _quantizing(original: Function) -> Function:
    def quantize(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.hf_device_map:
            recall_offloaded_weights(self.model)
            self.model.hf_device_map = _offloading_only_weights(self.model, self.hf_device_map)
        return original(self, *args, **kwargs)

    return quantize


def _offloading_only_weights(model: nn.Module, device_map: dict[str, Any]) -> dict[str, Any]:
    gpu = next((device for device in device_map.values() if device not in ("cpu", "disk")), None)
    modules = dict(model.named_modules())
    weightless = {name for name in device_map if name in modules and next(modules[name].parameters(), None) is None}
    if gpu is None:  # nothing is offloaded, so nothing needs a hook
        return {"": "cpu"} if set(device_map.values()) == {"cpu"} else device_map
    return {name: gpu if name in weightless and device == "cpu" else device for name, device in device_map.items()}
