"""The one test of whether something that was prepared for some modules still fits them."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

# A dictionary of a module, a key in it, and the function that sums up the value there.
Slot = tuple[dict[str, Any], str, Callable[[Any], Any]]

LOAD_COUNT = "_load_count"  # an attribute that grows when a layer's state is loaded in place
_call = getattr(operator, "call", lambda function, value: function(value))  # from Python 3.11
_identity = object.__hash__  # as telling as `id`, which takes five times as long once filelock has set its audit hook
_version = operator.attrgetter("_version")


class Snapshot:
    """Remembers what the slots hold. It keeps no tensor or module alive, and goes stale for good when one dies."""

    def __init__(self, modules: Iterable[nn.Module], slots: Iterable[Slot]) -> None:
        tables, self._keys, self._readers = map(list, zip(*slots))
        self._tables = tables
        self._state = self._read()
        values = list(map(dict.get, tables, self._keys))
        tensors = [value for value in values if isinstance(value, Tensor)]
        # Once these are freed, something else may come to have their address or id.
        mortals = (*modules, *tensors, *map(Tensor.untyped_storage, tensors))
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

    def pin(self) -> list[object]:
        """Holding this list keeps the modules and their memory alive, as a CUDA graph that reads them needs."""
        return [death() for death in self._deaths]

    def _read(self) -> list[Any]:
        """This runs on every call of a layer, so the loops are left to C."""
        return list(map(_call, self._readers, map(dict.get, self._tables, self._keys)))


def tensor_slots(module: nn.Module) -> Iterator[Slot]:
    """Notices when one of the module's own tensors moves or is replaced, and when its g_idx is written to."""
    attributes = vars(module)
    tables: list[dict[str, Any]] = [module._buffers, module._parameters]
    held = [(table, name) for table in tables for name in table]
    if "bias" in attributes:  # upstream's layers have no buffer for a bias that is absent
        held.append((attributes, "bias"))
    for table, name in held:
        yield table, name, Tensor.data_ptr if isinstance(table[name], Tensor) else type
        if name == "g_idx" and table[name] is not None and not table[name].is_inference():
            yield table, name, _version
    if held:
        yield attributes, LOAD_COUNT, repr


def call_slots(module: nn.Module) -> Iterator[Slot]:
    """Notices when calling the module comes to mean something else: it gets a hook, a `forward` or other children."""
    attributes = vars(module)
    yield from ((attributes, hooks, len) for hooks in ("_forward_hooks", "_forward_pre_hooks"))
    yield attributes, "forward", _identity
    if module._modules:
        yield attributes, "_modules", _child_ids


def outline_of(modules: list[nn.Module]) -> Snapshot:
    """A snapshot that is read in a third of the time of one of all the modules' slots. It looks into no tensor.

    So it misses a write into g_idx, and a new `.data` for as long as something keeps the old memory alive.
    """
    tables: list[dict[str, Any]] = [t for m in modules for t in (m._modules, m._buffers, m._parameters) if t]
    return Snapshot(modules, [({"outline": (tables, list(map(vars, modules)))}, "outline", _read_outline)])


def _read_outline(outline: tuple[list[dict[str, Any]], list[dict[str, Any]]]) -> tuple[object, ...]:
    tables, attributes = outline
    held = list(map(_identity, chain.from_iterable(map(dict.values, tables))))
    loads = list(map(dict.get, attributes, repeat(LOAD_COUNT)))
    forwards = list(map(dict.get, attributes, repeat("forward")))
    return RemovableHandle.next_id, held, loads, forwards  # torch counts every hook that is added, anywhere


def _child_ids(children: dict[str, nn.Module]) -> list[int]:
    return list(map(_identity, children.values()))
