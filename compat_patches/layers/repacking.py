"""Packed modules whose files hold the weight in another form than the kernels read.

Such a module starts with the file's tensors as its buffers. `repack` replaces them by the kernels' form, after which
`state_dict()` and `load_state_dict()` translate. A module that is offloaded is never repacked, since accelerate looks
its buffers up in the file. It translates on each call instead.
"""

from __future__ import annotations

import functools
from contextvars import ContextVar
from typing import Any, cast

from torch import Tensor, nn

from ..formats import PackedWeight
from ..formats.storage import Storage
from .linear import PackedModule, QuantizedLinear, new_unpacked_on_read, pack_in_place

# A file takes only contiguous tensors. transformers would make those copies on the GPU, for a whole shard at once.
is_saving = ContextVar("is_saving", default=False)


class Repacking(PackedModule):
    storage: Storage
    records: dict[str, Tensor] | None  # see `Storage.records`. None until the module is repacked

    def hold_as_stored(self, storage: Storage, tensors: dict[str, Tensor]) -> None:
        for name in storage.layout.tensor_names.values():
            del self._buffers[name]
        self._buffers.update(tensors)
        self.storage, self.records = storage, None

    def repack(self, records: dict[str, Tensor]) -> None:
        """The new buffers may be views, which the caller should make contiguous."""
        weight = self._held(None)
        for name in (*self.storage.specs(), *records):
            self._buffers.pop(name, None)
        self.hold(weight, self.dense_dtype)
        self.records = records

    def undo_repacking(self) -> None:
        if self.records is not None:
            weight = self._held(None)
            tensors = {name: tensor.contiguous() for name, tensor in self.storage.write(weight).items()}
            self.hold_as_stored(self.storage, {**tensors, **self.records})

    def _held(self, bias: Tensor | None) -> PackedWeight:
        if self.records is not None:
            return super()._held(bias)
        return self.storage.read(self._own_tensors())._replace(bias=bias)

    def _as_stored(self) -> dict[str, Tensor]:
        """Views where the two forms allow it. A copy goes to the host, or the GPU would hold the model twice."""
        weight = self._held(None)
        own, tensors = {tensor.data_ptr() for tensor in weight.tensors()}, dict(self.records or {})
        for name, tensor in self.storage.write(weight).items():
            stays = tensor.is_meta or (tensor.data_ptr() in own and not is_saving.get())
            tensors[name] = tensor if stays else tensor.contiguous().cpu()
        return tensors

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.records is not None:
            for name in self.layout.tensor_names.values():
                destination.pop(prefix + name, None)
            destination.update({prefix + name: tensor for name, tensor in self._as_stored().items()})

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: Any, strict: bool, missing: list[str], *others: Any
    ) -> None:
        """Translates only what is given, which is nothing when an adapter is loaded."""
        if self.records is not None:
            weight, specs = self._held(None), self.storage.specs()
            names = [name for name, spec in specs.items() if not spec.optional or weight.g_idx is not None]
            keys = {name: prefix + name for name in (*names, *self.records)}
            missing += [key for key in keys.values() if strict and key not in state_dict]
            if given := {name: state_dict.pop(key) for name, key in keys.items() if key in state_dict}:
                self.storage.check(given)
                tensors = given if len(given) == len(keys) else {**self._as_stored(), **given}
                weight = self.storage.read({name: tensor.to(weight.device) for name, tensor in tensors.items()})
            repacked = Storage(self.layout).write(weight)
            state_dict.update({prefix + name: tensor.contiguous() for name, tensor in repacked.items()})
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *others)


class RepackingLinear(QuantizedLinear, Repacking):  # type: ignore[override]
    def __init__(self, storage: Storage, tensors: dict[str, Tensor], bias: Tensor | None, bias_is_zero: bool) -> None:
        super().__init__(_stand_in(storage, tensors)._replace(bias=bias), bias_is_zero)
        self.hold_as_stored(storage, tensors)

    def packed_weight(self) -> PackedWeight | None:  # type: ignore[override]
        """None while each call makes the weight anew, so that nobody keeps its address."""
        return None if self.records is None else super().packed_weight()


def repack_in_place(module: Any, storage: Storage, tensors: dict[str, Tensor]) -> None:
    """`pack_in_place` for a weight that needs repacking."""
    pack_in_place(module, _stand_in(storage, tensors))
    module.__class__ = _repacking(module.__class__)
    module.hold_as_stored(storage, tensors)


def new_repacking(dense_class: type) -> nn.Module:
    """Pickles name this function."""
    packed_class: Any = type(new_unpacked_on_read(dense_class))
    return cast(nn.Module, object.__new__(_repacking(packed_class)))


@functools.cache
def _repacking(packed_class: Any) -> type:
    def reduce(self: Any, protocol: object) -> tuple[Any, ...]:
        return new_repacking, (self.dense_class,), vars(self)

    return type(packed_class.__name__, (Repacking, packed_class), {"__reduce_ex__": reduce})


def _stand_in(storage: Storage, tensors: dict[str, Tensor]) -> PackedWeight:
    """Has the right layout. `hold_as_stored` replaces its tensors."""
    return PackedWeight(storage.layout, *[next(iter(tensors.values()))] * 3)
