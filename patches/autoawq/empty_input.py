"""An input with no rows never reaches a back end. AutoAWQ 0.2.9 checks one dimension, in one of its layers."""

from __future__ import annotations

from types import ModuleType

from compat_patches.editor import Editor

from .._shared.guards import skipping_empty_input
from .linears import linear_class_name


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap(f"{linear_class_name(module)}.forward", skipping_empty_input("in_features", "out_features"))
