"""An input with no rows never reaches a back end, several of which make the row count a grid dimension."""

from __future__ import annotations

from types import ModuleType

from compat_patches.editor import Editor

from .._shared.guards import skipping_empty_input


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("QuantLinear.forward", skipping_empty_input("infeatures", "outfeatures"))
