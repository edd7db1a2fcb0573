"""Has `save_pretrained` write a packed model's tensors as its checkpoint held them, and the settings' own files."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import modeling_utils

from compat_patches.checkpoints.saving.stored_names import StoredNames
from compat_patches.editor import Function

from ..._shared.scoped import setting, substituted

# Of the save that is running in this thread: its translator, and the file that each tensor went to.
_current: ContextVar[tuple[StoredNames, dict[str, str]] | None] = ContextVar("stored_names", default=None)


@contextmanager
def writing_as_stored(model: Any, folder: Path, call: inspect.BoundArguments) -> Iterator[None]:
    """Edits this call. Each shard is translated as it is written, when offloaded and sharded tensors are at hand."""
    names, file_of = StoredNames(model), dict[str, str]()
    if "save_function" in call.arguments:  # for pickles, on transformers 4
        call.arguments["save_function"] = _translating(call.arguments["save_function"])
    save_file = _translating(vars(modeling_utils)["safe_save_file"])
    with setting(_current, (names, file_of)), substituted(modeling_utils, safe_save_file=save_file):
        yield
    if not file_of:  # only the main process writes
        return
    names.require_complete()
    for path in folder.glob("*.index*.json"):
        index = json.loads(path.read_text())
        path.write_text(json.dumps({**index, "weight_map": file_of}, indent=2, sort_keys=True) + "\n")
    for name, content in getattr(getattr(model, "hf_quantizer", None), "kept_files", {}).items():
        (folder / name).write_text(json.dumps(content, indent=4) + "\n")


def _translating(write: Function) -> Function:
    def write_shard(shard: dict[str, Tensor], path: Any, *args: Any, **kwargs: Any) -> None:
        if (current := _current.get()) is None:  # another thread's save
            write(shard, path, *args, **kwargs)
        elif stored := current[0].translate(shard):
            current[1].update(dict.fromkeys(stored, Path(path).name))
            with setting(_current, None):  # `write` is this function again, if another thread's save came first
                write(stored, path, *args, **kwargs)

    return write_shard
