"""Changes that last for one call, to reach into the middle of a long upstream function."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from compat_patches.editor import Function

_T = TypeVar("_T")
_ABSENT = object()
_lock = threading.RLock()
# (an owner's id, a name) -> what was there, then the values of the calls that are running, each in a list of its own.
_stacks: dict[tuple[int, str], list[list[object]]] = {}


@contextmanager
def substituted(owner: object, **values: object) -> Iterator[None]:
    """Sets attributes of a module, a class or an instance, and puts back what was there.

    Calls in several threads may overlap and end in any order. Each then sees the newest value, so a value must suit
    them all, and take what is particular to one call from a context variable.
    """
    entries = {name: [value] for name, value in values.items()}
    with _lock:
        for name, entry in entries.items():
            _stacks.setdefault((id(owner), name), [[vars(owner).get(name, _ABSENT)]]).append(entry)
            setattr(owner, name, entry[0])
    try:
        yield
    finally:
        with _lock:
            for name, entry in entries.items():
                _withdraw(owner, name, entry)


def _withdraw(owner: object, name: str, entry: list[object]) -> None:
    stack = _stacks[id(owner), name]
    stack[:] = [other for other in stack if other is not entry]
    if len(stack) == 1:
        del _stacks[id(owner), name]
    (value,) = stack[-1]
    if value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


@contextmanager
def setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Overlay:
    """Reads as `target` but for the given attributes. Put in one module's namespace, it leaves all others alone."""

    def __init__(self, target: object, **attributes: object) -> None:
        vars(self).update(attributes, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


def bound(function: Function, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """A call's arguments by name, defaults included, however the caller passed them."""
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call
