"""Runs mixtral-offloading's three launchers on our kernels."""

from __future__ import annotations

import functools
from types import ModuleType

from compat_patches.editor import Editor

from .recognition import launchers


def install(module: ModuleType, editor: Editor) -> None:
    names = launchers(module)
    from ..kernel_choice import take_over  # another project's module must not cost an import of torch
    from .launchers import launcher_for

    take_over(editor)
    for bits, name in names.items():
        editor.wrap(name, functools.partial(launcher_for, bits))
