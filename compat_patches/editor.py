"""The only way in which a fix changes upstream, so that every change can be taken back."""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from .engine.references import rebind_aliases
from .record import Unrecognised

Function = Callable[..., Any]


class _Origin(NamedTuple):
    """Which call of `wrap` made a wrapper. A fix that runs again makes the same calls, and they must do nothing."""

    patch_id: str
    fix: str
    ordinal: int  # among that fix's wrappers of the one function


# Our wrapper -> its origin and the function inside. An attribute would be copied by others' functools.wraps.
_wrappers: weakref.WeakKeyDictionary[Function, tuple[_Origin, Function]] = weakref.WeakKeyDictionary()


class Edit(NamedTuple):
    owner: Any
    name: str
    before: Any
    after: Any
    inherited: bool

    def revert(self) -> None:
        if vars(self.owner).get(self.name) is self.after:  # else it was reloaded, or is someone else's now
            if self.inherited:
                delattr(self.owner, self.name)
            else:
                wrapt.apply_patch(self.owner, self.name, self.before)
        if isinstance(self.owner, ModuleType) and self.before is not None and inspect.isfunction(self.after):
            rebind_aliases(self.after, self.before)


class Editor:
    """Given to a fix for one module.

    `kernels` is the value of COMPAT_PATCHES_KERNELS. `announce` takes a module that was loaded behind
    the import system's back. `remark` may be set to a function that adds to the reported reason.
    """

    def __init__(
        self, patch_id: str, fix: str, module: ModuleType, kernels: str, announce: Callable[[ModuleType], None]
    ) -> None:
        self._patch_id, self._fix, self._module = patch_id, fix, module
        self._times_wrapped: Counter[tuple[object, str]] = Counter()
        self.kernels, self.announce = kernels, announce
        self.remark: Callable[[], str] | None = None
        self.edits: list[Edit] = []

    def of(self, module: ModuleType) -> Editor:
        """An editor for another module, whose changes stand and fall with this one's."""
        other = copy.copy(self)
        other._module = module
        return other

    def wrap(self, path: str, factory: Callable[[Function], Function], parameters: tuple[str, ...] = ()) -> None:
        """Replaces the module's function or method at `path` with `factory(original)`. A second wrapper goes outside.

        The original's signature must start with `parameters`. The factory must return a plain function,
        because torch.compile silently skips a wrapt proxy.
        """
        try:
            owner, name, before = wrapt.resolve_path(self._module, path)
        except AttributeError:
            raise Unrecognised(f"{self._module.__name__} has no {path}") from None
        kind = type(before) if isinstance(before, (staticmethod, classmethod)) else None
        original = before.__func__ if isinstance(before, (staticmethod, classmethod)) else before
        is_function = inspect.isfunction(original) or hasattr(original, "cache_info")  # or one under `functools.cache`
        if not is_function or not has_parameters(original, parameters):
            raise Unrecognised(f"{self._module.__name__}.{path} is not a function of ({', '.join(parameters)}, ...)")
        inherited = name not in vars(owner)
        self._times_wrapped[owner, name] += 1
        origin = _Origin(self._patch_id, self._fix, self._times_wrapped[owner, name])
        if any(existing == origin for existing, _ in _layers(original)):
            return

        wrapper = functools.update_wrapper(factory(original), original)
        _wrappers[wrapper] = (origin, original)
        after = kind(wrapper) if kind else wrapper
        wrapt.apply_patch(owner, name, after)
        self.edits.append(Edit(owner, name, before, after, inherited))
        if owner is self._module:
            rebind_aliases(before, after)

    def add(self, path: str, value: object) -> None:
        """Gives the module, or one of its classes, an attribute that it does not have."""
        *parents, name = path.split(".")
        try:
            owner = functools.reduce(getattr, parents, self._module)
        except AttributeError:
            raise Unrecognised(f"{self._module.__name__} has no {'.'.join(parents)}") from None
        if name not in vars(owner):
            self.edits.append(Edit(owner, name, None, value, inherited=True))
            setattr(owner, name, value)


def has_parameters(function: Function, parameters: tuple[str, ...]) -> bool:
    return tuple(inspect.signature(function).parameters)[: len(parameters)] == parameters


def unpatched(function: Function) -> Function:
    for _, inner in _layers(function):
        function = inner
    return function


def _layers(function: Function) -> Iterator[tuple[_Origin, Function]]:
    while inspect.isfunction(function) and function in _wrappers:
        layer = _wrappers[function]
        yield layer
        function = layer[1]
