"""AWQ divides a norm's weight by its scales, so all that reads the norm's output must be multiplied by them."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function

from .._shared.quantizing.models import moe_blocks


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("AwqQuantizer._search_best_scale", _including_router, ("self", "module", "prev_op", "layers"))


def _including_router(original: Function) -> Function:
    """The router joins after the search, which would otherwise round it as if it were to be quantized."""

    def search_best_scale(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        norm, readers, scales = original(self, module, *args, **kwargs)
        blocks = moe_blocks(module)
        routers = [f"{name}.gate" for name, block in blocks.items() if block is kwargs.get("module2inspect")]
        return norm, tuple(dict.fromkeys([*readers, *routers])), scales

    return search_best_scale
