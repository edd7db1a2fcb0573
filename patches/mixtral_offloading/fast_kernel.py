"""Runs mixtral-offloading's three launchers on our kernels."""

from __future__ import annotations

import functools
from types import ModuleType

from compat_patches.editor import Editor

from .recognition import launchers


def install(module: ModuleType, editor: Editor) -> None:
    names = launchers(module)
    from .._shared.kernel_choice import offer_kernels  # another project's module must not cost an import of torch
    from .launchers import launcher_for

    offer_kernels(editor)
    for bits, name in names.items():
        editor.wrap(name, functools.partial(launcher_for, bits))
