from __future__ import annotations

from types import ModuleType

from compat_patches.editor import Editor
from compat_patches.record import Unrelated


def install(module: ModuleType, editor: Editor) -> None:
    raise Unrelated
