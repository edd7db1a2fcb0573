"""Looks at a config.json before transformers reads it, which the Auto classes do long before the model's own code.

Every user of transformers imports its module, so this file imports no torch.
"""

from __future__ import annotations

from pathlib import Path
from types import ModuleType
from typing import Any

from compat_patches.checkpoints.limits import MAX_SETTINGS_BYTES, faults_of_counts, read_json
from compat_patches.checkpoints.saving import recover
from compat_patches.checkpoints.source import SETTINGS_FILES
from compat_patches.editor import Editor, Function
from compat_patches.engine.messages import printable

_DECLARATION = (b'"quantization_config"', b"\\u005", b"\\u006", b"\\u007")  # JSON may spell a letter as an escape


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("PretrainedConfig._dict_from_json_file", _checking_first, ("cls", "json_file"))


def _checking_first(original: Function) -> Function:
    def dict_from_json_file(cls: type, json_file: Any) -> Any:
        path = Path(json_file)
        recover(path.parent)
        if path.is_file() and _may_be_quantized(path):
            for fault in faults_of_counts(read_json(path)):
                raise ValueError(printable(f"Cannot load {path.parent}: {fault}"))
        return original(cls, json_file)

    return dict_from_json_file


def _may_be_quantized(path: Path) -> bool:
    """Told without parsing, since a dense model's config has no limits."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(MAX_SETTINGS_BYTES), b"")
        is_declared = any(sign in block for block in blocks for sign in _DECLARATION)
    return is_declared or any(path.with_name(name).is_file() for name in SETTINGS_FILES)
