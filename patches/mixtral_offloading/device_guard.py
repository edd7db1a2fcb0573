"""Guards each launcher as a whole: it allocates its output on "cuda", so guarding the launch alone is not enough."""

from __future__ import annotations

from types import ModuleType

from compat_patches.editor import Editor

from .recognition import launchers


def install(module: ModuleType, editor: Editor) -> None:
    names = launchers(module)
    from .._shared.guards import on_device_of_input  # another project's module must not cost an import of torch

    for name in names.values():
        editor.wrap(name, on_device_of_input)
