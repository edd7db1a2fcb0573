"""Makes every packed layer of a model dense, one at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..layers.linear import PackedModule
from .convert import adopt_layers, make_dense, packed_layers
from .memory import free_bytes
from .shard import is_divided, is_held_by_fsdp

_SPARE_BYTES_PER_WEIGHT = (
    12  # of the largest layer: dequantizing it, and merging an adapter into it, take float32 copies
)


def dequantize_layers(model: nn.Module, dtype: torch.dtype | None = None, spare_weights: int = 0) -> None:
    """Raises before it changes anything, unless every layer can be made dense where it is.

    `spare_weights` is how many dense weights the caller will then need a passing copy of.
    """
    layers = packed_layers(model)
    for path, layer in layers.items():
        if is_divided(layer) or is_held_by_fsdp(layer):
            raise ValueError(
                f"Cannot dequantize {path}: it is divided among several processes. "
                "Save the adapter, and merge it in a single process."
            )
        if any(tensor.is_meta for tensor in layer.buffers()):
            raise ValueError(f"Cannot dequantize {path}: it is offloaded. Load the model with device_map='cpu'.")
    _scaled_activations(model)
    dense_type = dtype or getattr(model, "dtype", torch.float32)
    _check_room(layers.values(), torch.finfo(dense_type).bits // 8, spare_weights)
    adopt_layers(model)
    for layer in layers.values():
        make_dense(layer, dtype)


@torch.no_grad()
def fold_activation_scales(model: nn.Module) -> None:
    """AWQ may divide an activation by scales, which a plain model has no place for. They go into the next weight."""
    for parent, name, scaled, linear in _scaled_activations(model):
        linear.weight.copy_(linear.weight.float() / scaled.scales.to(linear.weight.device))
        setattr(parent, name, scaled.act)


def is_scaled_activation(module: nn.Module) -> bool:
    return type(module).__name__ == "ScaledActivation"  # ours or AutoAWQ's


def _scaled_activations(model: nn.Module) -> list[tuple[nn.Module, str, Any, Any]]:
    """Each with its parent, its name there, and the layer that it feeds."""
    found = []
    for path, parent in model.named_modules():
        for name, scaled in parent.named_children():
            if is_scaled_activation(scaled):
                width = scaled.scales.numel()
                fed = [layer for layer in parent.children() if getattr(layer, "in_features", None) == width]
                if len(fed) != 1:
                    raise ValueError(f"Cannot dequantize {path}: it is not clear which layer its scaled {name} feeds.")
                found.append((parent, name, scaled, fed[0]))
    return found


def _check_room(layers: Iterable[Any], bytes_per_weight: int, spare_weights: int) -> None:
    growth: Counter[torch.device] = Counter()
    largest: Counter[torch.device] = Counter()
    for layer in layers:
        layout = getattr(layer, "layout", None) or layer.packed_weight().layout
        codes = layer.codes if isinstance(layer, PackedModule) else layer.packed_weight().codes
        device, weights = codes.device, layout.in_features * layout.out_features
        freed = 0 if device.type == "cpu" else codes.nbytes  # on the CPU it may be a file's memory map
        growth[device] += weights * bytes_per_weight - freed
        largest[device] = max(largest[device], weights)
    for device, added in growth.items():
        needed = added + max(largest[device] * _SPARE_BYTES_PER_WEIGHT, spare_weights * bytes_per_weight)
        if (free := free_bytes(device)) is not None and needed > free:
            remedy = "Use a machine with more memory" if device.type == "cpu" else "Try `model.to('cpu')` first"
            raise MemoryError(
                f"The dense model needs {_size(needed)} more on {device}, where {_size(free)} are free. "
                f"Nothing was changed. {remedy}."
            )


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
