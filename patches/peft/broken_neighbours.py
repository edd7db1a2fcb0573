"""PEFT imports every quantization library that is installed, to learn whether a layer is one of that library's.

A layer cannot be from a library that nobody has imported. So only the imported ones count, and PEFT imports none.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function
from compat_patches.engine.messages import note
from compat_patches.record import Unrelated

from .._shared.scoped import substituted

# PEFT's test for a library -> the module and the name that PEFT then imports.
_NEEDS = {
    "is_auto_awq_available": ("awq.modules.linear", "WQLinear_GEMM"),
    "is_auto_gptq_available": ("auto_gptq.utils.import_utils", "dynamically_import_QuantLinear"),
    "is_gptqmodel_available": ("gptqmodel.nn_modules.qlinear", "BaseQuantLinear"),
}
_LOOK_UPS = ("dispatch_awq", "dispatch_gptq", "get_auto_gptq_quant_linear", "get_gptqmodel_quant_linear")


def count_imported_libraries(module: ModuleType, editor: Editor) -> None:
    for test, needed in _NEEDS.items():
        if hasattr(module, test):
            editor.wrap(test, _if_imported(*needed))


def survive_moved_names(module: ModuleType, editor: Editor) -> None:
    """A library that imports may still lack the class or function that this PEFT asks it for."""
    names = [name for name in _LOOK_UPS if getattr(vars(module).get(name), "__module__", None) == module.__name__]
    if not names:
        raise Unrelated
    for name in names:
        editor.wrap(name, _finding_nothing_on_failure(module))


def _imported(module: str, name: str) -> Any:
    # A failed import of a package leaves behind the modules of it that had succeeded.
    return getattr(sys.modules.get(module), name, None) if sys.modules.get(module.partition(".")[0]) else None


def _if_imported(module: str, name: str) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def is_available() -> bool:
            try:
                return _imported(module, name) is not None and bool(original())
            except ImportError as error:  # PEFT's answer to a release that it finds too old
                note(module, f"PEFT passes over {module.partition('.')[0]}: {error}")
                return False

        vars(is_available)["cache_clear"] = getattr(original, "cache_clear", None)
        return is_available

    return wrap


def _finding_nothing_on_failure(module: ModuleType) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def look_up(*args: Any, **kwargs: Any) -> Any:
            # Until 0.14 PEFT binds this class as it is imported, which may have been before AutoAWQ was.
            late = {"WQLinear_GEMM": _imported(*_NEEDS["is_auto_awq_available"])}
            try:
                with substituted(module, **(late if "WQLinear_GEMM" in original.__code__.co_names else {})):
                    return original(*args, **kwargs)
            except ImportError as error:
                note(original.__name__, f"PEFT's {original.__name__} is passed over: {error}")
                return None

        return look_up

    return wrap
