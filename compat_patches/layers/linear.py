"""Our own modules for packed weights. Their tensors have the names, shapes and types that checkpoints use."""

from __future__ import annotations

import functools
from typing import Any, cast

from torch import Tensor, nn

from ..formats import Layout, PackedWeight
from .binding import note_reload, packed_forward
from .functional import dense_weight


class PackedModule(nn.Module):
    """Holds one packed weight as buffers."""

    layout: Layout

    def hold(self, weight: PackedWeight) -> None:
        self.layout = weight.layout
        for field, name in weight.layout.tensor_names.items():
            self.register_buffer(name, getattr(weight, field))

    def _held(self, bias: Tensor | None) -> PackedWeight:
        buffers: dict[str, Any] = self._buffers  # four times as fast as the attributes
        tensors = {field: buffers[name] for field, name in self.layout.tensor_names.items()}
        return PackedWeight(self.layout, **tensors, bias=bias)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        note_reload(self)
        super()._load_from_state_dict(*args, **kwargs)


class QuantizedLinear(PackedModule):
    """`nn.Linear` over a packed weight. It computes in the dtype of its input.

    Set `bias_is_zero` to keep a bias in `state_dict()` only. auto-gptq saves zeros for the layers that have none.
    """

    bias: Tensor | None

    def __init__(self, weight: PackedWeight, bias_is_zero: bool = False) -> None:
        super().__init__()
        self.hold(weight)
        self.register_buffer("bias", weight.bias)
        self.in_features, self.out_features = weight.layout.shape
        self.infeatures, self.outfeatures = weight.layout.shape  # what PEFT reads before 0.13
        self.bias_is_zero = bias_is_zero

    def packed_weight(self) -> PackedWeight:
        return self._held(None if self.bias_is_zero else self._buffers["bias"])

    def forward(self, x: Tensor) -> Tensor:
        return packed_forward(self, x, QuantizedLinear.packed_weight)  # type: ignore[return-value]

    def extra_repr(self) -> str:
        layout = self.layout
        sizes = f"in_features={layout.in_features}, out_features={layout.out_features}"
        return f"{layout.name}, bits={layout.bits}, {sizes}, group_size={layout.group_size}"

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.bias_is_zero and f"{prefix}bias" in state_dict:
            self.bias_is_zero = not state_dict[f"{prefix}bias"].any()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _UnpackedOnRead(PackedModule):
    """Mixed into a class whose own code reads `self.weight`."""

    dense_class: type
    dtype_marker: Tensor

    @property
    def weight(self) -> Tensor:
        return dense_weight(self._held(None), self.dtype_marker.dtype).T

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """pickle finds a class by its name, and this one is made at run time."""
        return new_unpacked_on_read, (self.dense_class,), vars(self)


def pack_in_place(module: Any, weight: PackedWeight) -> None:
    """Gives a packed weight to a module that is not a plain linear layer, such as an MoE router."""
    module.register_buffer("dtype_marker", module.weight.new_empty(0), persistent=False)  # follows `model.to(dtype)`
    del module.weight
    module.__class__ = _unpacking_on_read(module.__class__)
    module.hold(weight)


def new_unpacked_on_read(dense_class: type) -> nn.Module:
    """Pickles name this function."""
    return cast(nn.Module, object.__new__(_unpacking_on_read(dense_class)))


@functools.cache
def _unpacking_on_read(dense_class: type) -> type:
    return type(dense_class.__name__, (_UnpackedOnRead, dense_class), {"dense_class": dense_class})
