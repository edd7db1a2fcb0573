"""The last step of every load."""

from __future__ import annotations

from torch import nn

from ..layers.binding import bind, weight_on_our_kernels
from ..layers.linear import PackedModule, QuantizedLinear
from ..layers.moe import bind_experts, has_packed_experts


def prepare(module: nn.Module, path: str = "") -> None:
    """Checks and binds each packed layer and each block of experts, so that a fault is named before the first call.

    A binding follows its layer, so whatever moves or changes afterwards is bound again when it is called.
    """
    if hasattr(type(module), "unshard"):  # FSDP gives its layers whole tensors only during a call
        return
    try:
        if has_packed_experts(module):
            bind_experts(module)
            return
        if isinstance(module, QuantizedLinear):
            module.may_sort = True
        is_final = module.settle() if isinstance(module, PackedModule) else True
        if (weight := weight_on_our_kernels(module)) is not None:
            bind(module, weight, is_final)
    except (ValueError, TypeError) as error:
        raise ValueError(f"in {path}, {error}") from None
    for name, child in module.named_children():
        prepare(child, f"{path}.{name}" if path else name)
