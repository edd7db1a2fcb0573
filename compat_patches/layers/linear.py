"""Our own modules for packed weights. Their tensors have the names, shapes and types that checkpoints use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..formats import Layout, PackedWeight
from ..formats.fingerprint import fingerprint, notes_on
from ..formats.sorted_gptq import in_current_order
from ..formats.storage import CODES, Storage
from ..old_layers import migrated
from .binding import BINDING, note_reload, packed_forward
from .embedding import PackedLookUp
from .functional import dense_weight, quantized_linear
from .holder import Holder, Wishes
from .known_code import is_offloaded
from .lazy_weight import LazyWeight, ReadOnlyWeight
from .tracing import is_compiling, is_jit_tracing, is_transformed
from .training import training_forward


class PackedModule(nn.Module):
    """Holds one packed weight as the checkpoint's tensors, and shows it as the dense `weight` that others expect."""

    storage: Storage
    record_names: tuple[str, ...]  # the buffers that only describe the weight
    dense_dtype = torch.float16  # of `weight`. It is the model's, while the scales keep the checkpoint's

    def hold(self, storage: Storage, stored: Mapping[str, Tensor], dense_dtype: torch.dtype) -> None:
        self.storage, self.dense_dtype, self._holder = storage, dense_dtype, Holder(storage)
        self.record_names = tuple(name for name in storage.records() if name in stored)
        self._buffers.update({name: stored.get(name) for name in (*storage.parts(), *self.record_names)})

    @property
    def layout(self) -> Layout:
        return self.storage.layout

    @property
    def weight(self) -> Tensor:
        """[out_features, in_features], read-only. Asking for its shape, dtype or device dequantizes nothing."""
        if is_compiling() or is_jit_tracing():  # which drop a result that is not used
            return self.dense_weight()
        expand = functools.partial(_expand, self._as_it_is_now())
        return LazyWeight.of(expand, self.layout.shape[::-1], dtype=self.dense_dtype, device=self.codes.device)

    @property
    def codes(self) -> Tensor:
        """The buffer that holds them, whatever the checkpoint calls it."""
        return self._own_tensors()[self._holder.parts[0].name]  # type: ignore[no-any-return]

    def dense_weight(self) -> Tensor:
        """`weight` as an ordinary tensor of its own."""
        return _expand(self)

    def settle(self, is_called: bool = False) -> bool:
        """Brings the tensors into the kernels' form, which no caller can tell. Returns whether that form is final."""
        if is_offloaded(self):  # it has its tensors for one call at a time
            return True
        return not is_transformed() and self._holder.settle(self._buffers, self._wishes(is_called))

    def _wishes(self, is_called: bool) -> Wishes | None:
        return None

    def _read(self, bias: Tensor | None) -> tuple[PackedWeight, bool]:
        """As `Holder.read`. In a compiled graph, our operators check the order when they run."""
        weight, is_own = self._holder.read(self._own_tensors(), bias)
        if is_compiling() or is_jit_tracing() or (current := in_current_order(weight)) is weight:
            return weight, is_own
        return current, False

    def _own_tensors(self) -> dict[str, Any]:
        """Four times as fast as the attributes."""
        return {**self._buffers, **self._parameters} if self._parameters else self._buffers

    def _as_it_is_now(self) -> PackedModule:
        """A shallow copy, since the layer may be moved or made dense before its `weight` is read."""
        layer = object.__new__(type(self))
        vars(layer).update(vars(self), _buffers=self._own_tensors().copy(), _parameters={})
        return layer

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not self._is_own_weight(value):  # PEFT assigns a layer its own weight when it removes an adapter
            raise ReadOnlyWeight

    def _is_own_weight(self, value: Any) -> bool:
        source = getattr(getattr(value, "_expand", None), "args", None)
        return source is not None and source[0].codes is self.codes

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """`to`, `half` and their like come through here."""
        own, specs = self._own_tensors(), self.storage.specs()
        fixed = {
            id(own.get(name)) for name in (*specs, *self.record_names) if not (name in specs and specs[name].castable)
        }

        def sparing(tensor: Tensor) -> Tensor:
            if id(tensor) in fixed and (sample := fn(_empty(tensor.dtype, tensor.device))).dtype != tensor.dtype:
                return tensor.to(sample.device)
            return fn(tensor)

        del own
        dense_dtype, self.dense_dtype = self.dense_dtype, fn(_empty(self.dense_dtype, "cpu")).dtype
        super()._apply(sparing, *args, **kwargs)  # type: ignore[no-untyped-call]
        self._holder.follow(self.codes.device)
        if self.dense_dtype != dense_dtype:  # which may want another form
            vars(self).pop(BINDING, None)
        self.settle()
        return self

    def make_parameter(self, name: str) -> None:
        """Turns a buffer into a frozen parameter, for code that looks at parameters only."""
        if (tensor := self._buffers.get(name)) is not None:
            setattr(self, name, nn.Parameter(tensor.lend() if hasattr(tensor, "lend") else tensor, requires_grad=False))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if CODES in self._own_tensors() and getattr(state_dict.get(f"{prefix}weight"), "itemsize", 0) == 1:
            state_dict[prefix + CODES] = state_dict.pop(f"{prefix}weight")  # as the checkpoint calls it
        self.storage.check(
            {name: state_dict[prefix + name] for name in self.record_names if prefix + name in state_dict}
        )
        note_reload(self)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if any(prefix + part.name in state_dict for part in self._holder.parts):
            self.settle()  # at once, since a CUDA graph may read the order of the inputs

    def __getstate__(self) -> dict[str, Any]:
        """Floats of one byte go as bytes, since torch cannot read them back from a plain pickle."""
        state = {name: value for name, value in vars(self).items() if name not in ("_holder", "_compiled_call_impl")}
        if narrow := {name: tensor for name, tensor in self._own_tensors().items() if _is_narrow_float(tensor)}:
            state["_buffers"] = {**self._buffers, **{name: tensor.view(torch.uint8) for name, tensor in narrow.items()}}
            state["_narrow_dtypes"] = {name: tensor.dtype for name, tensor in narrow.items()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrated(state))  # type: ignore[no-untyped-call]
        self._holder = Holder(self.storage)
        for name, dtype in vars(self).pop("_narrow_dtypes", {}).items():
            self._buffers[name] = self._own_tensors()[name].view(dtype)


def _is_narrow_float(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.is_floating_point() and tensor.element_size() == 1


def _empty(dtype: torch.dtype, device: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def _expand(layer: PackedModule) -> Tensor:
    if hasattr(layer.codes, "placements"):
        raise RuntimeError("Outside its forward pass, FSDP leaves this process only a part of a packed layer's weight.")
    return dense_weight(layer._read(None)[0], layer.dense_dtype).T.contiguous()


class QuantizedLinear(PackedModule, nn.Linear):  # type: ignore[override]
    """`nn.Linear` over a packed weight. It computes in the dtype of its input.

    Set `bias_is_zero` where the dense layer has no bias, and the checkpoint has zeros for one, as auto-gptq's do.
    It is then skipped until something else is written into it.
    """

    bias: Tensor | None  # type: ignore[assignment]
    may_sort = False  # its rows by group, on a GPU. Experts may not: the grouped kernel gives them all one order

    def __init__(self, weight: PackedWeight, bias_is_zero: bool = False) -> None:
        storage = Storage(weight.layout)
        self._set_up(storage, storage.write(weight.tensors), weight.bias, bias_is_zero)

    @classmethod
    def of_stored(
        cls, storage: Storage, stored: Mapping[str, Tensor], bias: Tensor | None = None, bias_is_zero: bool = False
    ) -> QuantizedLinear:
        layer = cls.__new__(cls)
        layer._set_up(storage, stored, bias, bias_is_zero)
        return layer

    def _set_up(self, storage: Storage, stored: Mapping[str, Tensor], bias: Tensor | None, bias_is_zero: bool) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a dense weight
        self.hold(storage, stored, torch.get_default_dtype())  # as nn.Linear does. transformers sets it to the model's
        self.register_buffer("bias", bias)
        self.in_features, self.out_features = storage.layout.shape
        self.infeatures, self.outfeatures = storage.layout.shape  # what PEFT reads before 0.13
        self.skips_zero_bias = bias_is_zero

    @property
    def bias_is_zero(self) -> bool:
        if self.skips_zero_bias and not _is_zero(self._own_tensors()["bias"]):
            self.skips_zero_bias = False
        return self.skips_zero_bias

    def packed_weight(self) -> PackedWeight | None:
        """What the kernels read. None while each call makes the weight anew, so that nobody keeps its address."""
        binding = vars(self).get(BINDING)
        if binding is None or not binding.is_current():
            self.settle()
        weight, is_own = self._read(self._bias())
        return weight if is_own else None

    def _weight_for_a_call(self) -> PackedWeight:
        return self._read(self._bias())[0]

    def _bias(self) -> Tensor | None:
        """A compiled graph adds even a bias of zeros, since it would not notice a write."""
        return None if not (is_compiling() or is_jit_tracing()) and self.bias_is_zero else self._own_tensors()["bias"]

    def _wishes(self, is_called: bool) -> Wishes | None:
        return Wishes(self.dense_dtype, self.may_sort, is_called)

    def forward(self, x: Tensor) -> Tensor:
        if type(x) is Tensor and x.requires_grad and not is_compiling():
            if self._holder.parts[0].name in self._parameters or is_offloaded(self):  # lent by FSDP or accelerate
                return quantized_linear(x, self._weight_for_a_call())
            return training_forward(self, x, QuantizedLinear._weight_for_a_call)  # type: ignore[return-value]
        return packed_forward(self, x, QuantizedLinear._weight_for_a_call)  # type: ignore[return-value]

    def extra_repr(self) -> str:
        layout = self.layout
        sizes = f"in_features={layout.in_features}, out_features={layout.out_features}"
        return f"{layout.name}, bits={layout.bits}, {sizes}, group_size={layout.group_size}"


def _is_zero(bias: Tensor | None) -> bool:
    if bias is None or bias.requires_grad:
        return bias is None
    notes, values = notes_on(bias), fingerprint(bias)
    if values is not None and notes.get("zeros") != values:
        if bias.cpu().any():
            return False
        notes["zeros"] = values
    return True


class _UnpackedOnRead(PackedModule):
    """Mixed into a class whose own code reads `self.weight`."""

    dense_class: type

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """pickle finds a class by its name, and this one is made at run time."""
        return new_unpacked_on_read, (self.dense_class,), self.__getstate__()


def pack_in_place(module: Any, storage: Storage, stored: Mapping[str, Tensor]) -> None:
    """Gives a packed weight to a module that is not a plain linear layer, such as an MoE router or an embedding."""
    dtype = module.weight.dtype
    del module.weight
    module.__class__ = _unpacking_on_read(module.__class__)
    module.hold(storage, stored, dtype)


def new_unpacked_on_read(dense_class: type) -> nn.Module:
    """Pickles name this function."""
    return cast(nn.Module, object.__new__(_unpacking_on_read(dense_class)))


@functools.cache
def _unpacking_on_read(dense_class: type) -> type:
    bases = [dense_class]
    if issubclass(dense_class, nn.Embedding):
        bases = [PackedLookUp] if dense_class is nn.Embedding else [dense_class, PackedLookUp]
    return type(dense_class.__name__, (_UnpackedOnRead, *bases), {"dense_class": dense_class})
