"""Names that the two libraries import, and that transformers or PEFT has since moved or removed.

Each is lent to its old module only while the library's module executes, so nobody else comes to rely on it.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

from compat_patches.editor import Editor
from compat_patches.record import NotNeeded

from .scoped import substituted

# The importing module -> where it looks for a name -> where that is now.
_MOVED = {
    "awq.quantize.scale": {"transformers.activations:PytorchGELUTanh": "transformers.activations:GELUTanh"},
    "auto_gptq.modeling._base": {
        "transformers.modeling_utils:no_init_weights": "transformers.initialization:no_init_weights",
        "transformers.utils.hub:create_commit": "huggingface_hub:create_commit",
        "transformers.utils.hub:create_repo": "huggingface_hub:create_repo",
    },
    "auto_gptq.utils.peft_utils": {"peft.peft_model:PEFT_TYPE_TO_MODEL_MAPPING": f"{__name__}:UNREAD_TUNERS"},
}

# auto-gptq enters tuners that were written for PEFT 0.5 here, for good. PEFT's real table must not get them.
UNREAD_TUNERS: dict[object, type] = {}


@contextmanager
def lend(module: ModuleType) -> Iterator[None]:
    with ExitStack() as loans:
        for old, new in _missing(module).items():
            owner, name = _locate(old)
            loans.enter_context(substituted(owner, **{name: getattr(*_locate(new))}))
        yield


def report(module: ModuleType, editor: Editor) -> None:
    names = [old.partition(":")[2] for old in _missing(module)]
    if not names:
        raise NotNeeded("the names that it imports are all there")
    editor.remark = lambda: f"supplied {', '.join(names)}"


def _missing(module: ModuleType) -> dict[str, str]:
    return {old: new for old, new in _MOVED.get(module.__name__, {}).items() if not hasattr(*_locate(old))}


def _locate(reference: str) -> tuple[ModuleType, str]:
    module_name, name = reference.split(":")
    return importlib.import_module(module_name), name
