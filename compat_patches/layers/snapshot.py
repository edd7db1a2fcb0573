"""The one test of whether something that was prepared for some modules still fits them."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.affine import is_followed
from ..formats.fingerprint import fingerprint, is_slow_to_read
from .stored_tensor import StoredTensor

# A dictionary of a module, a key in it, and the function that sums up the value there.
Slot = tuple[dict[str, Any], str, Callable[[Any], Any]]

_call = getattr(operator, "call", lambda function, value: function(value))  # from Python 3.11
_identity = object.__hash__  # as telling as `id`, which takes five times as long once filelock has set its audit hook
_stamp = operator.attrgetter("whole.held.stamp")
# Before 2.2, torch makes a storage's Python object anew each time, and frees it without clearing its weak references.
_STORAGES_LAST = torch.__version__ >= "2.2"


def is_borrowed(module: object) -> bool:
    """Whether our kernels only read this layer's weight, which its own library and PEFT go on managing.

    A patch gives its class `packed_weight()` and two more methods. `kernel_dtype(dtype)` is the dtype in which it
    multiplies an input of that one, or None for its own code. `weight_state()` lists the tensors and settings that it
    keeps outside its parameters.
    """
    return hasattr(type(module), "weight_state")


class _WeightState(weakref.ref[Any]):
    """Stands in a slot for what a borrowed layer lists."""

    def values(self) -> list[Any]:
        return self().weight_state()  # type: ignore[no-any-return,union-attr]

    def summary(self) -> list[Any]:
        return [value.data_ptr() if isinstance(value, Tensor) else value for value in self.values()]


class Snapshot:
    """Remembers what the slots hold. It keeps no tensor or module alive, and goes stale for good when one dies."""

    def __init__(self, modules: Iterable[nn.Module], slots: Iterable[Slot]) -> None:
        tables, self._keys, self._readers = map(list, zip(*slots))
        self._tables = tables
        self._state = self._read()
        values = list(map(dict.get, tables, self._keys))
        tensors = list(_memory_of(values))
        # Once these are freed, something else may come to have their address or id.
        mortals = (*modules, *tensors, *map(Tensor.untyped_storage, tensors if _STORAGES_LAST else ()))
        expire: Callable[[object], None] = lambda _: tables.clear()  # noqa: E731
        self._deaths = [weakref.ref(mortal, expire) for mortal in mortals]
        self._functions = [value for value in values if callable(value) and not isinstance(value, nn.Module)]

    def is_current(self) -> bool:
        try:
            return self._read() == self._state
        except (TypeError, AttributeError, RuntimeError):  # a slot holds another kind of thing now
            return False

    def is_alive(self) -> bool:
        return bool(self._tables)

    def _read(self) -> list[Any]:
        """This runs on every call of a layer, so the loops are left to C."""
        return list(map(_call, self._readers, map(dict.get, self._tables, self._keys)))


def tensor_slots(module: nn.Module) -> Iterator[Slot]:
    """Notices a change in anything that a launch over the module's own tensors bakes in.

    That is a tensor's address and form, the order that g_idx gives, and whether a bias of zeros can be skipped.
    """
    attributes = vars(module)
    held = [
        (table, name)
        for table in _tables_of(module)
        for name in table
        if name not in attributes.get("record_names", ())
    ]
    if "bias" in attributes:  # upstream's layers have no buffer for a bias that is absent
        held.append((attributes, "bias"))
    for table, name in held:
        tensor = table[name]
        if not isinstance(tensor, Tensor):
            yield table, name, type
        elif type(tensor) is StoredTensor:
            yield table, name, _stamp if tensor.whole else _identity
        elif type(tensor) is Tensor and is_fingerprinted(module, name):
            yield table, name, _followed_address if is_followed(tensor) else fingerprint
            if not is_slow_to_read(tensor):  # elsewhere, asking for its address would count as a write
                yield table, name, Tensor.data_ptr
        else:
            yield table, name, Tensor.data_ptr
    if is_borrowed(module):
        yield {"": _WeightState(module)}, "", _WeightState.summary


def is_fingerprinted(module: nn.Module, name: str) -> bool:
    """Whether the choice of a kernel rests on this tensor's values."""
    return name.endswith("g_idx") or (name == "bias" and bool(vars(module).get("skips_zero_bias")))


def held_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Those that last for as long as the module's `tensor_slots` stay as they are."""
    outside = [vars(module).get("bias"), _WeightState(module) if is_borrowed(module) else None]
    return _memory_of([*outside, *(each for table in _tables_of(module) for each in table.values())])


def _tables_of(module: nn.Module) -> list[dict[str, Any]]:
    holder = vars(module).get("_holder")
    return [module._buffers, module._parameters, *([holder.implied] if holder else [])]


def _memory_of(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if type(value) is StoredTensor:
            yield from (each for each in (value.held, value.order) if each is not None)
        elif type(value) is _WeightState:
            yield from _memory_of(value.values())
        elif isinstance(value, Tensor):
            yield value


def _followed_address(g_idx: Tensor) -> int:
    return g_idx.data_ptr() if is_followed(g_idx) else 0


def call_slots(module: nn.Module) -> Iterator[Slot]:
    """Notices when calling the module comes to mean something else: it gets a hook, a `forward` or other children."""
    attributes = vars(module)
    yield from ((attributes, hooks, len) for hooks in ("_forward_hooks", "_forward_pre_hooks"))
    yield attributes, "forward", _identity
    if module._modules:
        yield attributes, "_modules", _child_ids


def _child_ids(children: dict[str, nn.Module]) -> list[int]:
    return list(map(_identity, children.values()))
