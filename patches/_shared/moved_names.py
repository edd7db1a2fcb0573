"""Names that AutoAWQ and auto-gptq import, and that this transformers or PEFT has moved, removed or does not have yet.

Each is lent to the module where it is looked for only while the library's module executes, so nobody else comes to
rely on it.
"""

from __future__ import annotations

import ast
import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor
from compat_patches.record import NotNeeded

from .scoped import substituted

# Where a library looks for a name -> where that is in the releases that lack it there.
_MOVED = {
    "transformers:BaseImageProcessor": "transformers.image_processing_utils:BaseImageProcessor",
    "transformers.activations:PytorchGELUTanh": "transformers.activations:GELUTanh",
    "transformers.modeling_utils:no_init_weights": "transformers.initialization:no_init_weights",
    "transformers.modeling_utils:shard_checkpoint": f"{__name__}:shard_checkpoint",
    "transformers.utils.hub:create_commit": "huggingface_hub:create_commit",
    "transformers.utils.hub:create_repo": "huggingface_hub:create_repo",
    "peft.peft_model:PEFT_TYPE_TO_MODEL_MAPPING": f"{__name__}:UNREAD_TUNERS",
}
_FAMILIES = "transformers.models."

# auto-gptq enters tuners that were written for PEFT 0.5 here, for good. PEFT's real table must not get them.
UNREAD_TUNERS: dict[object, type] = {}

_lent: dict[str, list[str]] = {}  # by the module that borrowed them


@contextmanager
def lend(module: ModuleType) -> Iterator[None]:
    _lent[module.__name__] = []
    with ExitStack() as loans:
        for source, name in _imports_of(module):
            if (moved := _MOVED.get(f"{source}:{name}")) or source.startswith(_FAMILIES):
                owner = loans.enter_context(_real_or_empty(source))
                if not hasattr(owner, name):
                    loans.enter_context(substituted(owner, **{name: _fetch(moved) if moved else _absent_class(name)}))
                    _lent[module.__name__].append(name)
        yield


def report(module: ModuleType, editor: Editor) -> None:
    library = module.__name__.partition(".")[0]
    if not _lent_to(library):
        raise NotNeeded("the names that it imports are all there")
    editor.remark = lambda: f"supplied {', '.join(_lent_to(library))}"


def shard_checkpoint(tensors: dict[str, Any], max_shard_size: int | str, weights_name: str) -> tuple[Any, Any]:
    """Each file's tensors, and their index if there are several files. transformers had this until 4.47."""
    split = _fetch("huggingface_hub:split_torch_state_dict_into_shards")
    plan = split(tensors, filename_pattern=weights_name.replace(".", "{suffix}.", 1), max_shard_size=max_shard_size)
    shards = {file: {key: tensors[key] for key in keys} for file, keys in plan.filename_to_tensors.items()}
    return shards, {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename} if plan.is_sharded else None


def _lent_to(library: str) -> list[str]:
    return sorted({name for module, names in _lent.items() if module.startswith(f"{library}.") for name in names})


def _imports_of(module: ModuleType) -> Iterator[tuple[str, str]]:
    """Each `from source import name` that runs whenever the module does."""
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            yield from ((statement.module, alias.name) for alias in statement.names)


@contextmanager
def _real_or_empty(name: str) -> Iterator[ModuleType]:
    """AutoAWQ imports every family that it supports, so one that transformers lacks would stop all the others."""
    try:
        real = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not str(error.name).startswith(_FAMILIES):
            raise
    else:
        yield real
        return
    sys.modules[name] = ModuleType(name)
    try:
        yield sys.modules[name]
    finally:
        del sys.modules[name]


def _absent_class(name: str) -> type:
    """It serves in an annotation and in `isinstance`, which is all that AutoAWQ does with a family's classes."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ImportError(f"This release of transformers has no {name}.")

    return type(name, (), {"__init__": refuse})


def _fetch(reference: str) -> Any:
    module_name, name = reference.split(":")
    return getattr(importlib.import_module(module_name), name)
