"""Calls back while chosen modules are imported or reloaded, and afterwards."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from typing import Any

    Importing = Callable[[ModuleType], AbstractContextManager[object]]


class Finder:
    def __init__(
        self, wanted: Callable[[str], bool], importing: Importing, imported: Callable[[ModuleType], None]
    ) -> None:
        self._wanted, self._importing, self._imported = wanted, importing, imported

    def install(self) -> None:
        """Goes to the front, also when another finder has taken that place since."""
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]

    def remove(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self._wanted(name):
            return None
        finders = list(sys.meta_path)
        if self not in finders:  # another thread has just removed us
            return None
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self._importing, self._imported)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, importing: Importing, imported: Callable[[ModuleType], None]) -> None:
        self._loader, self._importing, self._imported = loader, importing, imported

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)  # a copy has no `_loader` at first

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        if spec is not None and spec.loader is self:
            module.__loader__ = spec.loader = self._loader  # the module keeps no trace of us
        name = module.__name__
        registered = sys.modules.get(name) is module
        with self._importing(module):
            self._loader.exec_module(module)
        # A lazy module puts another object in its place, and that is the one that the user gets.
        successor = sys.modules.get(name) if registered else module
        if isinstance(successor, ModuleType):
            self._imported(successor)
