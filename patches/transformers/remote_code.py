"""transformers executes a model's own code by file path, which no import finder sees."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function


def announce_loads(module: ModuleType, editor: Editor) -> None:
    def announcing(original: Function) -> Function:
        def get_class_in_module(*args: Any, **kwargs: Any) -> Any:
            found = original(*args, **kwargs)
            # The class may come from a sibling of the file that was asked for.
            for name, loaded in list(sys.modules.items()):
                if name.startswith("transformers_modules."):
                    editor.announce(loaded)
            return found

        return get_class_in_module

    editor.wrap("get_class_in_module", announcing)
