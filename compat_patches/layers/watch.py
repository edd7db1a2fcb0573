"""Notices when a tree of modules changes: one is wrapped, hooked or swapped, or one of its buffers moves.

Looking at every module of sixty experts takes longer than a token's whole work. So a quick look asks only whether
torch has registered anything since the last thorough one, and looks at the first child, which any move or cast of the
whole tree changes too. It misses a write straight into `_buffers`, `_modules` or `.data` of a later child, for as
long as what was there is kept alive elsewhere.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..kernels import dispatch
from .tracing import is_compiling

_registrations = 0


class Watch:
    """Holds the modules' own dictionaries. `on_death` is called as soon as a module or a buffer's memory is freed."""

    def __init__(self, tree: nn.Module, on_death: Callable[[object], object]) -> None:
        _count_registrations()
        _, *modules = tree.modules()
        self._everything = _Snapshot(tree, modules)
        self._first_child = _Snapshot(tree, list(modules[0].modules()))
        self._attributes = [vars(module) for module in modules]
        self._signs = self._read_signs()
        memory = [buffer.untyped_storage() for buffer in tree.buffers()]
        self._deaths = [weakref.ref(mortal, on_death) for mortal in (*modules, *memory)]

    def is_unchanged(self, thorough: bool) -> bool:
        signs = self._read_signs()
        if not thorough and signs == self._signs:
            return self._first_child.is_current()
        if not self._everything.is_current():
            return False
        self._signs = signs
        return True

    def _read_signs(self) -> tuple[int, ...]:
        return _registrations, RemovableHandle.next_id, sum(map(len, self._attributes))


class _Snapshot:
    """Reads the state in loops that run in C."""

    def __init__(self, tree: nn.Module, modules: Sequence[nn.Module]) -> None:
        self._tree = vars(tree)
        self._children = [module._modules for module in modules if module._modules]
        self._attributes = [vars(module) for module in modules]
        self._hooks = [hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        held = [(m._buffers, name) for m in modules for name, buffer in m._buffers.items() if buffer is not None]
        self._buffers, self._names = [buffers for buffers, _ in held], [name for _, name in held]
        self._state = self._read()

    def is_current(self) -> bool:
        try:
            return self._read() == self._state
        except TypeError:  # a buffer is gone
            return False

    def _read(self) -> tuple[Any, ...]:
        children = [self._tree["_modules"], *self._children]
        return (
            dispatch.generation,
            any(self._hooks),
            list(map(id, chain.from_iterable(map(dict.values, children)))),
            list(map(dict.get, self._attributes, repeat("forward"))),
            list(map(Tensor.data_ptr, map(dict.get, self._buffers, self._names))),  # type: ignore[arg-type]
        )


@functools.cache
def _count_registrations() -> None:
    def count(*_: object) -> None:
        global _registrations
        if not is_compiling():  # which would guard on the count
            _registrations += 1

    nn.modules.module.register_module_module_registration_hook(count)
    nn.modules.module.register_module_buffer_registration_hook(count)
