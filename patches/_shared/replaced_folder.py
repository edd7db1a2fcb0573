"""Keeps a load from mixing two models, when a save replaces the folder's files while they are read.

A save's first step and its last both replace config.json, so that file's time tells. This file imports no torch.
"""

from __future__ import annotations

import gc
import inspect
import os
from pathlib import Path
from typing import Any, NamedTuple

from compat_patches.checkpoints.saving import recover
from compat_patches.checkpoints.source import CONFIG, may_be_quantized
from compat_patches.editor import Function

_TRIES = 3
# With these, the caller has read the config already, or other processes take part in the load.
_UNREPEATABLE = ("config", "tp_plan", "device_mesh", "distributed_config")


class _Stamp(NamedTuple):
    time: int
    is_quantized: bool


def loading_one_model(original: Function, tries: int = _TRIES) -> Function:
    """For a method whose first argument names the folder. A load that a save has overtaken starts again."""
    keyword = next(name for name in inspect.signature(original).parameters if name not in ("cls", "self"))

    def load(owner: Any, *args: Any, **options: Any) -> Any:
        config = Path(str(args[0] if args else options.get(keyword)), options.get("subfolder") or "", CONFIG)
        for _ in range(1 if any(options.get(name) is not None for name in _UNREPEATABLE) else tries):
            before = _stamp(config)
            try:
                loaded = original(owner, *args, **options)
            except Exception:
                if not _was_replaced(config, before):
                    raise
            else:
                if not _was_replaced(config, before):
                    return loaded
                del loaded
            gc.collect()
        raise OSError(f"Another model was saved into {config.parent} while it was being loaded. Load it again.")

    return load


def _stamp(config: Path) -> _Stamp | None:
    if not os.path.isfile(config):
        return None
    recover(config.parent)  # which waits for a save that is moving its files
    return _Stamp(config.stat().st_mtime_ns, may_be_quantized(config)) if config.is_file() else None


def _was_replaced(config: Path, before: _Stamp | None) -> bool:
    """A dense model that follows a dense one is left to transformers."""
    after = before and _stamp(config)
    return before is not None and after != before and (before.is_quantized or bool(after and after.is_quantized))
