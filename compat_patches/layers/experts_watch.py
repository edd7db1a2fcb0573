"""Notices any change to a list of experts after which the grouped kernel would not compute what they do."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..formats.fingerprint import fingerprint, is_marked, writes_found
from ..torch_internals import address_for_reading, is_copy_on_write
from .known_code import is_silu
from .snapshot import Slot, Snapshot, call_slots, tensor_slots

_TORCHS_OWN = set(vars(nn.Module())) - {"training"}
_identity = object.__hash__
_CODE = operator.attrgetter("forward", "__call__")


def snapshot_of(experts: nn.Module) -> Snapshot:
    _, *modules = experts.modules()
    of_each = (chain(call_slots(module), _backward_slots(module), tensor_slots(module)) for module in modules)
    return Snapshot([experts, *modules], chain(call_slots(experts), *of_each, _code_slots(experts)))


def outline_of(experts: nn.Module) -> Snapshot:
    """Misses nothing that `snapshot_of` notices, in under half the time. But a hook on any module makes it stale."""
    modules = list(experts.modules())
    columns: dict[Any, tuple[list[Any], list[str]]] = defaultdict(lambda: ([], []))
    for table, key, reader in chain(*map(tensor_slots, modules)):
        has_mark = reader is fingerprint and is_marked(table[key])  # torch can be asked for that without Python
        for own in (is_copy_on_write, address_for_reading) if has_mark else (reader,):
            columns[own][0].append(table)
            columns[own][1].append(key)
    outline = (dict(columns), _children_of(modules), list(map(vars, modules)))
    return Snapshot(modules, [({"": outline}, "", _read_outline), *_code_slots(experts)])


def _read_outline(outline: Any) -> tuple[object, ...]:
    """The loops are left to C."""
    columns, children, attributes = outline
    tensors = [list(map(reader, map(dict.get, *column))) for reader, column in columns.items()]
    held = list(map(_identity, chain.from_iterable(map(dict.values, children))))
    forwards = list(map(dict.get, attributes, repeat("forward")))
    hooks_added = RemovableHandle.next_id  # anywhere
    return hooks_added, writes_found["count"], tensors, held, forwards


def _backward_slots(module: nn.Module) -> Iterator[Slot]:
    yield from ((vars(module), hooks, len) for hooks in ("_backward_hooks", "_backward_pre_hooks"))


def _code_slots(experts: nn.Module) -> Iterator[Slot]:
    """Each module's class, that class's code, and what an activation or a gate is set to."""
    _, *modules = experts.modules()
    yield {"": _children_of([experts, *modules])}, "", _classes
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


def _children_of(modules: list[nn.Module]) -> list[dict[str, Any]]:
    return [module._modules for module in modules if module._modules]


def _classes(children: list[dict[str, Any]]) -> list[type]:
    return list(map(type, chain.from_iterable(map(dict.values, children))))


def _code(classes: list[type]) -> list[Any]:
    return list(map(_CODE, classes))
