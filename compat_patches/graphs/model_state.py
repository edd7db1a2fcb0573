"""Notices any change to a model that would make a graph of it wrong."""

from __future__ import annotations

import functools
import itertools
import numbers
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ..layers.binding import BINDING
from ..layers.known_code import hooks_for_inference
from ..layers.moe import has_packed_experts
from ..layers.snapshot import Slot, Snapshot, call_slots, tensor_slots
from .code import ReachableCode
from .shadow import TORCHS_OWN

_PLAIN = (numbers.Number, str, type(None))
_SEQUENCES = (list, tuple, set)


class ModelState:
    """The modules' tensors, hooks, children, classes, code and settings, such as which adapter is on.

    Of the tensors that are plain attributes, only those whose id is in `tensors_used` count. Some models replace
    others in every call.
    """

    def __init__(
        self,
        modules: list[nn.Module],
        configs: Iterable[object],
        code: ReachableCode,
        tensors_used: Collection[int],
        followed: Iterable[dict[str, Any]] = (),
    ) -> None:
        """The numbers in the `followed` dictionaries reach the graph in another way, so only their kinds count."""
        slots = [slot for module in modules for slot in (*_call_slots(module), *tensor_slots(module))]
        followed_ids = set(map(id, followed))
        for attributes in map(vars, (*modules, *configs)):
            slots += (
                (table, name, _kinds if id(table[name]) in followed_ids else reader)
                for table, name, reader in _attribute_slots(attributes, code.names, tensors_used)
            )
        # An eager step through a block of experts gives it a new binding, if it has changed.
        experts = list(filter(has_packed_experts, modules))
        blocks = list(map(vars, experts))
        slots += [(block, BINDING, id) for block in blocks]
        self._bindings = [block[BINDING] for block in blocks if block.get(BINDING)]
        self._experts = list(map(weakref.ref, experts))
        self._snapshot, self._code = Snapshot(modules, slots), code
        self._modules, self._classes = list(map(weakref.ref, modules)), list(map(type, modules))
        self._deaths: list[weakref.ref[Any]] = []

    def is_current(self) -> bool:
        same_classes = [type(module()) for module in self._modules] == self._classes
        return same_classes and self.is_alive() and self._code.is_current() and self._snapshot.is_current()

    def are_experts_current(self) -> bool:
        """Ask after `is_current`, unless an eager step has just run. Thousands of them take milliseconds."""
        blocks = (each() for each in self._experts)
        return all(not (own := vars(block).get(BINDING)) or own.watch.is_current(block) for block in blocks)

    def is_alive(self) -> bool:
        """Whether all the memory is still there. This is quick enough to ask before every replay."""
        return self._snapshot.is_alive() and all(binding.watch.is_alive() for binding in self._bindings)

    def call_when_moved(self, callback: Callable[[], object]) -> None:
        """As soon as a parameter's memory is freed, as by `model.cpu()`. Only the first call counts."""
        if self._deaths:
            return
        modules = [module for each in self._modules if (module := each()) is not None]
        storages = (each.untyped_storage() for module in modules for each in module.parameters(recurse=False))
        self._deaths = [weakref.ref(storage, lambda _: callback()) for storage in storages]


def plain_settings(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in TORCHS_OWN and _is_plain(value)}


def _call_slots(module: nn.Module) -> Iterator[Slot]:
    """A trainer puts a hook on the embedding and takes it off again, which changes no step."""
    may_get_one = isinstance(module, nn.Embedding) or module._forward_hooks
    for table, name, reader in call_slots(module):
        yield table, name, _hook_ids if may_get_one and name == "_forward_hooks" else reader


def _hook_ids(hooks: dict[int, Any]) -> list[int]:
    return list(map(id, hooks_for_inference(hooks)))


def _attribute_slots(
    attributes: dict[str, Any], read: Collection[str], tensors_used: Collection[int]
) -> Iterator[Slot]:
    """`read` has the names that the model's code mentions."""
    yield {"all": attributes}, "all", len  # a new attribute may hide a method or a default
    for name, value in attributes.items():
        if isinstance(value, Tensor):
            if id(value) in tensors_used:
                yield attributes, name, _summary
        elif name not in TORCHS_OWN and name not in (BINDING, "forward"):
            if _is_plain(value):
                yield attributes, name, repr
            elif name in read:
                has_parts = isinstance(value, (dict, functools.partial, *_SEQUENCES))
                yield attributes, name, _summary if has_parts else object.__hash__  # its identity


def _kinds(table: dict[str, Any]) -> object:
    return id(table), [(name, isinstance(value, numbers.Real)) for name, value in table.items()]


def _summary(value: object) -> object:
    """All that a graph may have taken from a value. It holds a scalar on the host as a constant."""
    if isinstance(value, Tensor):
        return value.data_ptr(), value.item() if value.is_cpu and not value.dim() else None
    if isinstance(value, (dict, *_SEQUENCES)):
        return list(map(_summary, value.items() if isinstance(value, dict) else value))
    if isinstance(value, functools.partial):  # each switch of gradient checkpointing makes a new one
        return _summary([value.func, value.args, value.keywords])
    return repr(value) if isinstance(value, _PLAIN) else id(value)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, itertools.chain(value, value.values())))
    return all(map(_is_plain, value)) if isinstance(value, _SEQUENCES) else isinstance(value, _PLAIN)
