"""DDP takes buffers for statistics that change, and broadcasts them before every step. Packed weights are buffers."""

from __future__ import annotations

from typing import Any

from torch import nn

from compat_patches.editor import Function
from compat_patches.layers.linear import PackedModule
from compat_patches.passes.dequantize import is_scaled_activation
from compat_patches.passes.idle_experts import cover_idle_experts

from .gloo import sending_bytes


def sparing_packed_weights(original: Function) -> Function:
    def __init__(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        with sending_bytes(module):
            original(self, module, *args, **kwargs)  # which makes all processes equal once, packed weights included
        layers = {path: layer for path, layer in self.module.named_modules() if _holds_frozen_buffers(layer)}
        if layers:
            frozen = {name for path, layer in layers.items() for name, _ in layer.named_buffers(path)}
            self.parameters_to_ignore = {*self.parameters_to_ignore, *frozen}
            self._assign_modules_buffers()
        cover_idle_experts(self.module.modules())

    return __init__


def _holds_frozen_buffers(layer: nn.Module) -> bool:
    return isinstance(layer, PackedModule) or "qweight" in layer._buffers or is_scaled_activation(layer)
