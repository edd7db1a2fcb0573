"""Finds the references that were taken before a function was replaced, or restored."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from itertools import repeat
from operator import is_
from types import MethodType, ModuleType
from typing import Any


def rebind_aliases(old: object, new: object) -> None:
    """Redirects every `from module import function`, the user's script included."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            namespace = ModuleType.__getattribute__(module, "__dict__")  # without waking a lazy module
            if any(map(is_, namespace.values(), repeat(old))):  # few have it, and this loop runs in C
                for name in [name for name, value in list(namespace.items()) if value is old]:
                    namespace[name] = new


def rebind_saved_forwards(model: Any, unpatched: Callable[[Any], Any]) -> None:
    """accelerate's hooks and auto-gptq's PEFT layers keep a bound `forward`, which a change to the class misses."""
    base = getattr(sys.modules.get("torch.nn.modules.module"), "Module", None)
    if base is None:
        return
    modules = [item for item in gc.get_objects() if issubclass(type(item), base)]
    for module in (*modules, *(model.modules() if model is not None else ())):
        for name in ("forward", "_old_forward"):
            saved = vars(module).get(name)
            if isinstance(saved, MethodType):
                current = getattr(type(saved.__self__), "forward", None)
                if current is not None and unpatched(current) is unpatched(saved.__func__):
                    vars(module)[name] = MethodType(current, saved.__self__)
