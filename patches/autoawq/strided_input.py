"""AutoAWQ's kernels take an input's address and ignore its strides, so they get a contiguous one."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch import Tensor

from compat_patches.editor import Editor, Function

from .linears import linear_class_name


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap(f"{linear_class_name(module)}.forward", _with_contiguous_input, ("self", "x"))


def _with_contiguous_input(original: Function) -> Function:
    def forward(self: Any, x: Tensor) -> Any:
        return original(self, x.contiguous())

    return forward
