"""Notices any change to a model that would make a graph of it wrong."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ..layers.binding import BINDING
from ..layers.moe import has_packed_experts
from ..layers.snapshot import Slot, Snapshot, call_slots, tensor_slots

_PLAIN = (bool, int, float, str, type(None))


class ModelState:
    """The modules' tensors, hooks, children, classes and settings, such as which adapter is on.

    Of the tensors that are plain attributes, only those whose id is in `tensors_used` count. Some models replace
    others in every call.
    """

    def __init__(self, modules: list[nn.Module], configs: Iterable[object], tensors_used: Collection[int]) -> None:
        slots = [slot for module in modules for slot in (*call_slots(module), *tensor_slots(module))]
        for owner in (*modules, *configs):
            slots += _attribute_slots(vars(owner), tensors_used)
        # The prompt has just passed through each block of experts, which takes a new binding if it has changed.
        blocks = [vars(module) for module in modules if has_packed_experts(module)]
        slots += [(block, BINDING, id) for block in blocks]
        self._bindings = [block[BINDING] for block in blocks if block.get(BINDING)]
        self._snapshot = Snapshot(modules, slots)
        self._forwards = {type(module): type(module).forward for module in modules}

    def is_current(self) -> bool:
        same_code = all(kind.forward is forward for kind, forward in self._forwards.items())
        return same_code and not has_global_hooks() and self.is_alive() and self._snapshot.is_current()

    def is_alive(self) -> bool:
        """Whether all the memory is still there. This is quick enough to ask before every replay."""
        return self._snapshot.is_alive() and all(binding.snapshot.is_alive() for binding in self._bindings)


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def plain_settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if _is_plain(value)}


def _attribute_slots(attributes: dict[str, Any], tensors_used: Collection[int]) -> Iterator[Slot]:
    for name, value in attributes.items():
        if isinstance(value, Tensor):
            if id(value) in tensors_used:
                yield attributes, name, Tensor.data_ptr
        elif name not in _TORCHS_OWN and _is_plain(value):
            yield attributes, name, repr


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, itertools.chain(value, value.values())))
    return all(map(_is_plain, value)) if isinstance(value, (list, tuple, set)) else isinstance(value, _PLAIN)


_TORCHS_OWN = {*vars(nn.Module()), BINDING} - {"training"}
