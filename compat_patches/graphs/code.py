"""Finds the Python code that a model's forward pass can run, vouches for it, and notices when any of it is replaced.

A replay runs no Python. That is harmless only for code that does nothing but compute from tensors and from settings
that we watch, so only code from a list of packages is captured. Nothing is run to find it: the search follows the names
that each function mentions, through its globals and through the model's classes and modules.
"""

from __future__ import annotations

import dis
import functools
import gc
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .guard import Uncapturable
from .reason import WHILE_DECODING

_FOLLOWED = ("torch.nn",)
_TRUSTED = {
    *("compat_patches", "torch", "triton", "numpy", "packaging", "typing_extensions"),
    *getattr(sys, "stdlib_module_names", ()),  # from Python 3.10
    *("builtins", "collections", "contextlib", "copy", "dataclasses", "enum", "functools", "inspect", "typing"),
} - {"unittest"}  # a mock stands for a user's code
_CONSTANTS = (int, float, str)  # switches and settings, beside the code
_CONTAINERS = (list, tuple, set, frozenset)
# These are called on tensors and dictionaries. A model's methods of the same names, such as `to`, are not meant.
_NOT_OF_MODULES = {*dir(Tensor), *dir(dict)} - {"__getitem__", "__getattribute__"}


class Packages(NamedTuple):
    """Whose code may be captured, besides torch's, ours and the standard library's."""

    followed: tuple[str, ...]  # the models' libraries. Users patch these, so the search goes through their functions
    trusted: tuple[str, ...] = ()  # what those call, such as libraries of kernels


class ReachableCode:
    """Raises Uncapturable for foreign code. It holds classes and functions, and no module of the model.

    `classes` are those of other objects whose methods the model calls. `choices` are the settings that may select an
    entry of a registry, such as the name of an attention function.
    """

    def __init__(
        self, modules: Mapping[str, nn.Module], classes: Iterable[type], choices: Collection[str], packages: Packages
    ) -> None:
        self._choices, self._packages = choices, packages
        self.names = {"__call__", "forward", "__getattr__", "__getattribute__"}  # all that the code mentions
        self._seen: dict[int, object] = {}
        self._bindings: dict[tuple[int, str], tuple[Callable[..., Any], Any, str]] = {}
        self._namespaces: dict[type, Mapping[str, Any]] = {}  # `vars` gives a new view of a class each time
        kinds = {type(module): path for path, module in [*modules.items()][::-1]}
        for kind, path in (*kinds.items(), *((kind, kind.__name__) for kind in classes)):
            self._vouch(kind, path or "the model")
        searched: set[str] = set()
        while names := self.names - searched:
            searched |= names
            self._search_classes(kinds, names - _NOT_OF_MODULES)
            self._search_classes([Tensor, *classes], names)
            for path, module in modules.items():
                for name in (vars(module).keys() & names) - {"forward", "_old_forward"}:  # see `only_computes`
                    self._vouch(vars(module)[name], f"{path}.{name}".lstrip("."))
        self._seen, self._values = {}, self._read()

    def is_current(self) -> bool:
        return all(map(operator.is_, self._read(), self._values))

    def _read(self) -> list[Any]:
        return [read(owner, name) for read, owner, name in self._bindings.values()]

    def _search_classes(self, kinds: Iterable[type], names: set[str]) -> None:
        """Each base is watched for itself, since `super()` reaches it and a patch may come to hide it."""
        for kind in kinds:
            defined = {
                name for base in kind.__mro__[:-1] for name in vars(base).keys() & names if _is_watched(base, name)
            }
            for base in kind.__mro__[:-1]:
                for name in defined:
                    self._bind(MappingProxyType.get, self._namespaces.setdefault(base, vars(base)), name, base.__name__)

    def _search_function(self, function: FunctionType) -> None:
        names, strings = _mentioned(function.__code__)
        self.names |= names | strings  # a string may be an argument of getattr
        namespaces = {id(function.__globals__): function.__globals__}
        pending = list(namespaces.values())
        while pending:
            namespace = pending.pop()
            for name in namespace.keys() & names:
                value, where = namespace[name], namespace.get("__name__", "")
                if callable(value) and not is_known(value, self._packages) and _is_imported_by(namespace, value):
                    self._seen[id(value)] = value  # the library's own choice of a dependency
                if callable(value) or isinstance(value, (ModuleType, *_CONSTANTS)):
                    self._bind(dict.get, namespace, name, where)
                if isinstance(value, ModuleType) and self._is_searched(value) and id(vars(value)) not in namespaces:
                    pending.append(namespaces.setdefault(id(vars(value)), vars(value)))
                elif isinstance(value, Mapping):
                    for key in [key for key in self._choices if key in value]:
                        self._bind(_entry, value, key, name)

    def _is_searched(self, module: ModuleType) -> bool:
        return module.__name__ == "torch" or _is_within(module.__name__, (*_FOLLOWED, *self._packages.followed))

    def _bind(self, read: Callable[..., Any], owner: Any, name: str, where: str) -> None:
        if (id(owner), name) not in self._bindings:
            self._bindings[id(owner), name] = read, owner, name
            self._vouch(read(owner, name), f"{where}.{name}")

    def _vouch(self, value: Any, where: str) -> None:
        if id(value) in self._seen or isinstance(value, (Tensor, ModuleType)):
            return
        self._seen[id(value)] = value
        if not is_known(value, self._packages):
            name = getattr(value, "__qualname__", type(value).__qualname__)
            raise Uncapturable(
                f"{where} is {name} from {_origin(value)}, whose code a graph would not run again",
                f"Put the library's own code back {WHILE_DECODING}",
            )
        if isinstance(value, FunctionType) and _is_within(_origin(value), (*_FOLLOWED, *self._packages.followed)):
            self._search_function(value)
        for inner in _inner(value):
            self._vouch(inner, where)


def is_foreign(value: Any, packages: Packages) -> bool:
    """Whether calling the value may run a user's code. It looks through wrappers, and follows no names."""
    pending, seen = [value], {}
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            if not is_known(value, packages):
                return True
            pending += _inner(value)
    return False


def is_known(value: Any, packages: Packages) -> bool:
    package = _origin(value).partition(".")[0]
    return package in _TRUSTED or package in packages.followed or package in packages.trusted


def _origin(value: Any) -> str:
    """The module whose source has this code. `functools.wraps` falsifies a function's `__module__`."""
    if not isinstance(value, FunctionType):
        return str((value if isinstance(value, type) else type(value)).__module__)
    file = value.__code__.co_filename
    is_generated = file.startswith("<") and not file.startswith("<frozen") and not value.__name__.startswith("__")
    return file if is_generated else str(value.__globals__.get("__name__"))  # as when edited source is run by exec


def _is_imported_by(namespace: dict[str, Any], value: Any) -> bool:
    """Whether the module's own source imports the package that the value comes from."""
    get_code = getattr(namespace.get("__loader__"), "get_code", None)
    steps = list(dis.get_instructions(source)) if get_code and (source := get_code(namespace["__name__"])) else []
    # An import is three instructions: its level, which is 0 unless it is relative, its names, and the module.
    imports = {own.argval for level, own in zip(steps, steps[2:]) if own.opname == "IMPORT_NAME" and not level.argval}
    return _origin(value).partition(".")[0] in {name.partition(".")[0] for name in imports} - {"unittest"}


def _inner(value: Any) -> list[Any]:
    """The code that a wrapper or a container holds."""
    if isinstance(value, FunctionType):
        cells = [content for cell in value.__closure__ or () for content in gc.get_referents(cell)]  # one may be empty
        return list(filter(callable, (*cells, *(value.__defaults__ or ()))))
    if isinstance(value, (MethodType, staticmethod, classmethod)):
        return [value.__func__]
    if isinstance(value, functools.partial):
        return list(filter(callable, (value.func, *value.args, *value.keywords.values())))
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, (dict, *_CONTAINERS)):
        return list(value.values() if isinstance(value, dict) else value)
    if not callable(value) or isinstance(value, type):
        return []
    methods = (getattr(type(value), name, None) for name in ("__call__", "forward"))
    return [*methods, *filter(callable, getattr(value, "__dict__", {}).values())]


@functools.lru_cache(maxsize=4096)
def _mentioned(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Its globals and attributes, and its strings that could name one. Those of its inner functions count too."""
    inner = [_mentioned(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    strings = frozenset(text for text in code.co_consts if isinstance(text, str) and text.isidentifier())
    return frozenset(code.co_names).union(*(each[0] for each in inner)), strings.union(*(each[1] for each in inner))


def _is_watched(kind: type, name: str) -> bool:
    return callable(value := vars(kind)[name]) or isinstance(value, (property, staticmethod, classmethod, *_CONSTANTS))


def _is_within(module: str, packages: Iterable[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def _entry(registry: Mapping[str, Any], key: str) -> Any:
    return registry.get(key)
