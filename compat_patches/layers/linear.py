"""Our own modules for packed weights. Their tensors have the names, shapes and types that checkpoints use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..formats import Layout, PackedWeight
from .binding import note_reload, packed_forward
from .functional import dense_weight
from .lazy_weight import LazyWeight, ReadOnlyWeight
from .reordering import Reordering
from .tracing import is_compiling, is_jit_tracing
from .training import training_forward


class PackedModule(nn.Module):
    """Holds one packed weight as buffers, and shows it as the dense `weight` that other code expects."""

    layout: Layout
    dense_dtype = torch.float16  # of `weight`. It is the model's, while the scales keep the checkpoint's

    def hold(self, weight: PackedWeight, dense_dtype: torch.dtype) -> None:
        self.layout, self.dense_dtype = weight.layout, dense_dtype
        for field, name in weight.layout.tensor_names.items():
            self.register_buffer(name, getattr(weight, field))

    @property
    def weight(self) -> Tensor:
        """[out_features, in_features], read-only. Asking for its shape, dtype or device expands nothing."""
        if is_compiling() or is_jit_tracing():  # which drop a result that is not used
            return self.dense_weight()
        expand = functools.partial(_expand, self._as_it_is_now())
        device = self._first_matrix().device
        return LazyWeight.of(expand, self.layout.shape[::-1], dtype=self.dense_dtype, device=device)

    def dense_weight(self) -> Tensor:
        """`weight` as an ordinary tensor of its own."""
        return _expand(self)

    def _as_it_is_now(self) -> PackedModule:
        """A shallow copy, since the layer may be moved or made dense before its `weight` is read."""
        layer = object.__new__(type(self))
        vars(layer).update(vars(self), _buffers=self._own_tensors().copy(), _parameters={})
        return layer

    def _first_matrix(self) -> Any:
        return next(tensor for tensor in self._own_tensors().values() if tensor is not None and tensor.dim() == 2)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not self._is_own_weight(value):  # PEFT assigns a layer its own weight when it removes an adapter
            raise ReadOnlyWeight

    def _is_own_weight(self, value: Any) -> bool:
        source = getattr(getattr(value, "_expand", None), "args", None)
        return source is not None and source[0]._first_matrix() is self._first_matrix()

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """`to`, `half` and their like come through here."""
        self.dense_dtype = fn(torch.empty(0, dtype=self.dense_dtype, device="cpu")).dtype
        return super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]

    def _held(self, bias: Tensor | None) -> PackedWeight:
        own = self._own_tensors()
        tensors = {field: own[name] for field, name in self.layout.tensor_names.items()}
        return PackedWeight(self.layout, **tensors, bias=bias)

    def _own_tensors(self) -> dict[str, Any]:
        """Four times as fast as the attributes."""
        return {**self._buffers, **self._parameters} if self._parameters else self._buffers

    def make_parameter(self, name: str) -> None:
        """Turns a buffer into a frozen parameter, for code that looks at parameters only."""
        if (tensor := self._buffers.get(name)) is not None:
            setattr(self, name, nn.Parameter(tensor, requires_grad=False))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        note_reload(self)
        super()._load_from_state_dict(*args, **kwargs)


def _expand(layer: PackedModule) -> Tensor:
    if hasattr(layer._first_matrix(), "placements"):
        raise RuntimeError("Outside its forward pass, FSDP leaves this process only a part of a packed layer's weight.")
    return dense_weight(layer._held(None), layer.dense_dtype).T.contiguous()


class QuantizedLinear(Reordering, PackedModule, nn.Linear):  # type: ignore[override]
    """`nn.Linear` over a packed weight. It computes in the dtype of its input.

    Set `bias_is_zero` to keep a bias in `state_dict()` only. auto-gptq saves zeros for the layers that have none.
    """

    bias: Tensor | None  # type: ignore[assignment]

    def __init__(self, weight: PackedWeight, bias_is_zero: bool = False) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a dense weight
        self.hold(weight, torch.get_default_dtype())  # as nn.Linear does. transformers sets it to the model's
        self.register_buffer("bias", weight.bias)
        self.in_features, self.out_features = weight.layout.shape
        self.infeatures, self.outfeatures = weight.layout.shape  # what PEFT reads before 0.13
        self.bias_is_zero = bias_is_zero

    def packed_weight(self) -> PackedWeight:
        return self._held(None if self.bias_is_zero else self._own_tensors()["bias"])

    def forward(self, x: Tensor) -> Tensor:
        if self.awaits_reordering:
            self.reorder_before(x)
        # A layer has parameters where its bias is trained. FSDP makes them too, and like offloading only lends them.
        if type(x) is Tensor and x.requires_grad and not (is_compiling() or self._parameters or self._is_offloaded()):
            return training_forward(self, x, QuantizedLinear.packed_weight)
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

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """pickle finds a class by its name, and this one is made at run time."""
        return new_unpacked_on_read, (self.dense_class,), vars(self)


def pack_in_place(module: Any, weight: PackedWeight) -> None:
    """Gives a packed weight to a module that is not a plain linear layer, such as an MoE router."""
    dtype = module.weight.dtype
    del module.weight
    module.__class__ = _unpacking_on_read(module.__class__)
    module.hold(weight, dtype)


def new_unpacked_on_read(dense_class: type) -> nn.Module:
    """Pickles name this function."""
    return cast(nn.Module, object.__new__(_unpacking_on_read(dense_class)))


@functools.cache
def _unpacking_on_read(dense_class: type) -> type:
    return type(dense_class.__name__, (_UnpackedOnRead, dense_class), {"dense_class": dense_class})
