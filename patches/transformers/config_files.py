"""Looks at a config.json before transformers reads it, which the Auto classes do long before the model's own code.

Every user of transformers imports its module, so this file imports no torch.
"""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from compat_patches.checkpoints.limits import faults_of_counts, read_json
from compat_patches.checkpoints.saving import recover
from compat_patches.checkpoints.source import CONFIG, may_be_quantized
from compat_patches.editor import Editor, Function
from compat_patches.engine.messages import printable

from .._shared.hub import HubSource
from .._shared.replaced_folder import loading_one_model


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("PretrainedConfig._dict_from_json_file", _checking_first, ("cls", "json_file"))
    if not hasattr(hub := importlib.import_module("transformers.utils.hub"), "resolve_revision"):
        editor.of(hub).wrap("cached_file", _binding_to_its_commit, ("path_or_repo_id", "filename"))


def guard_auto_classes(module: ModuleType, editor: Editor) -> None:
    """Each has its own copy of the method."""
    for name, kind in list(vars(module).items()):
        if name.startswith("AutoModel") and "from_pretrained" in vars(kind):
            editor.wrap(f"{name}.from_pretrained", loading_one_model)


def _checking_first(original: Function) -> Function:
    def dict_from_json_file(cls: type, json_file: Any) -> Any:
        path = Path(json_file)
        recover(path.parent)
        if path.is_file() and may_be_quantized(path):
            for fault in faults_of_counts(read_json(path)):
                raise ValueError(printable(f"Cannot load {path.parent}: {fault}"))
        return original(cls, json_file)

    return dict_from_json_file


def _binding_to_its_commit(original: Function) -> Function:
    """The Hub's client asks for a branch's commit and then for its file, and a push may land between the two.

    So a quantized model's config that has just come by a branch's name is fetched again, by its commit.
    """

    def cached_file(path_or_repo_id: Any, filename: str, *args: Any, **options: Any) -> Any:
        if filename != CONFIG or args or os.path.exists(str(path_or_repo_id)):
            return original(path_or_repo_id, filename, *args, **options)
        source = HubSource(str(path_or_repo_id), options)
        known = [source.cached(CONFIG), source.cached(CONFIG, options.get("_commit_hash"))]
        path = original(path_or_repo_id, filename, **options)
        if path is None or (Path(path) in known and not options.get("force_download")) or source.is_offline:
            return path
        commit = importlib.import_module("transformers.utils.hub").extract_commit_hash(path, None)
        if commit in (None, source.revision) or not may_be_quantized(Path(path)):
            return path
        return original(path_or_repo_id, filename, **{**options, "revision": commit, "force_download": True})

    return cached_file
