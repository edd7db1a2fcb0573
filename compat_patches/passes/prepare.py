"""The last step of every load."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..layers.binding import bind
from ..layers.linear import QuantizedLinear
from ..layers.moe import bind_experts, has_packed_experts
from ..layers.repacking import RepackingLinear


def prepare(module: nn.Module, path: str = "") -> None:
    """Checks and binds each packed layer and each block of experts, so that a fault is named before the first call.

    A binding follows its layer, so whatever moves or changes afterwards is bound again when it is called.
    """
    layer: Any = module
    if hasattr(type(module), "unshard"):  # FSDP gives its layers whole tensors only during a call
        return
    try:
        if has_packed_experts(module):
            for expert_layer in module.modules():
                _allow_reordering(expert_layer, may_sort=False)
            bind_experts(module)
            return
        _allow_reordering(module, may_sort=True)
        if hasattr(type(module), "packed_weight") and (weight := layer.packed_weight()) is not None:
            bind(module, weight)
    except (ValueError, TypeError) as error:
        raise ValueError(f"in {path}, {error}") from None
    for name, child in module.named_children():
        prepare(child, f"{path}.{name}" if path else name)


def _allow_reordering(layer: Any, may_sort: bool) -> None:
    """Only for our own whole layers that keep their tensors: not for upstream's, a share, or an offloaded one."""
    words = layer._buffers.get("qweight") if type(layer) in (QuantizedLinear, RepackingLinear) else None
    if words is not None and not words.is_meta and layer.packed_weight() is not None:
        layer.allow_reordering(may_sort)
