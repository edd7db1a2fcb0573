"""Notices any change to a list of experts after which the grouped kernel would not compute what they do."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..formats.fingerprint import fingerprint, is_marked, writes_found
from . import native_fields
from .held import latest
from .known_code import is_silu
from .snapshot import Slot, Snapshot, call_slots, tensor_slots
from .stored_tensor import StoredTensor

_TORCHS_OWN = set(vars(nn.Module())) - {"training"}
_TABLES = ("_buffers", "_parameters", "_modules", "_forward_hooks", "_forward_pre_hooks")
_READINGS_FOR_A_NEW_OUTLINE = 16  # of the snapshot, which then have cost as much as making one
_identity = object.__hash__
_CODE = operator.attrgetter("forward", "__call__")


class ExpertsWatch:
    """Its snapshot of every module takes longer to read than a block takes to run. So an outline is asked first, which
    misses nothing and takes a tenth of the time, but goes stale for harmless reasons too.
    """

    _events: tuple[object, ...]
    _false_alarms: int

    def __init__(self, experts: nn.Module, has_outline: bool) -> None:
        self._has_outline = has_outline and native_fields.can_read()
        self._take(experts)

    def is_alive(self) -> bool:
        return self._snapshot.is_alive()

    def is_current(self, experts: nn.Module) -> bool:
        events = _events()
        is_quiet = self._outline is not None and events == self._events
        if is_quiet and self.is_alive() and self._outline.is_current():  # type: ignore[union-attr]
            return True
        if not self._snapshot.is_current():
            return False
        self._events, self._false_alarms = _events(), self._false_alarms + is_quiet
        if self._false_alarms >= _READINGS_FOR_A_NEW_OUTLINE:
            self._take(experts)
        return True

    def _take(self, experts: nn.Module) -> None:
        modules = list(experts.modules())
        of_calls = chain(*map(call_slots, modules), *map(_backward_slots, modules[1:]))
        of_tensors, of_code = list(chain(*map(tensor_slots, modules[1:]))), list(_code_slots(experts, modules[1:]))
        of_classes = {"": [module._modules for module in modules if module._modules]}, "", _classes
        self._snapshot = Snapshot(modules, [*of_calls, *of_tensors, of_classes, *of_code])
        self._outline = Snapshot(modules, [*_outlined(modules, of_tensors), *of_code]) if self._has_outline else None
        self._events, self._false_alarms = _events(), 0


def _events() -> tuple[object, ...]:
    """What the outline does not show. These count every model's hooks, written fingerprints and changes of form."""
    return RemovableHandle.next_id, writes_found["count"], latest["change"]


def _outlined(modules: list[nn.Module], of_tensors: list[Slot]) -> Iterator[Slot]:
    """One slot for all that native fields show, which may be read only while the tensors live. The others stay."""
    attributes = list(map(vars, modules))
    tables = [own[name] for own in attributes for name in _TABLES]
    tensors, watched = [], set(map(id, tables))
    for table, key, reader in of_tensors:
        value, is_watched = table[key], id(table) in watched
        if is_watched and _has_native_fields(value, reader):
            tensors.append(value)
        elif not is_watched or not (value is None or type(value) is StoredTensor):
            yield table, key, reader
    yield {"": (native_fields.NativeFields(modules, tables, tensors), attributes, tables)}, "", _read_outline


def _read_outline(outline: Any) -> tuple[object, ...]:
    fields, attributes, _ = outline
    return fields.read(), list(map(dict.get, attributes, repeat("forward")))


def _has_native_fields(value: object, reader: object) -> bool:
    """Whether they show all that the reader would."""
    is_plain = type(value) in (Tensor, nn.Parameter)
    return is_plain and (reader is Tensor.data_ptr or (reader is fingerprint and is_marked(value)))  # type: ignore[arg-type]


def _backward_slots(module: nn.Module) -> Iterator[Slot]:
    yield from ((vars(module), hooks, len) for hooks in ("_backward_hooks", "_backward_pre_hooks"))


def _code_slots(experts: nn.Module, modules: list[nn.Module]) -> Iterator[Slot]:
    """The code of the modules' classes, and what an activation or a gate is set to."""
    yield {"": list({type(module) for module in modules})}, "", _code
    gates = {vars(expert)["apply_gate"] for expert in experts.children() if "apply_gate" in vars(expert)}
    for gate in gates:
        yield {"": getattr(gate, "keywords", None)}, "", repr
        for owner in owners_of_gate(gate):
            yield from chain(call_slots(owner), ((vars(owner), name, repr) for name in settings_of(owner)))
    for expert in experts.children():
        if gates:
            yield from ((vars(expert), name, _identity) for name in ("apply_gate", "interleaved"))
        act_fn = getattr(expert, "act_fn", None)
        if not isinstance(act_fn, nn.Module):
            yield vars(expert), "act_fn", _identity
        elif not is_silu(act_fn):
            yield from ((vars(act_fn), name, repr) for name in settings_of(act_fn))


def owners_of_gate(apply_gate: Any) -> list[Any]:
    """The module whose method it is, and those in that module."""
    owner = getattr(apply_gate, "__self__", None)
    return list(owner.modules()) if isinstance(owner, nn.Module) else []


def settings_of(act_fn: nn.Module) -> dict[str, Any]:
    """Such as a slope or a limit."""
    settings = {name: value for name, value in vars(act_fn).items() if name not in _TORCHS_OWN}
    return {
        name: value for name, value in settings.items() if name[0] != "_" and name != "config" and not callable(value)
    }


def _classes(children: list[dict[str, Any]]) -> list[type]:
    return list(map(type, chain.from_iterable(map(dict.values, children))))


def _code(classes: list[type]) -> list[Any]:
    return list(map(_CODE, classes))
