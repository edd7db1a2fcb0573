"""Changes that last for one call, to reach into the middle of a long upstream function."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from compat_patches.editor import Function


@contextmanager
def substituted(owner: object, **values: object) -> Iterator[None]:
    """Sets attributes of a module, a class or an instance, and puts back what was there."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in values:
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)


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
