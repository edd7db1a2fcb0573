"""Takes all the patches through their life cycle on the real libraries, and records what each one changed."""

import contextlib
import gc
import importlib
import json
import os
import shutil
import sys
from pathlib import Path

from compat_patches import apply, status, undo
from compat_patches.engine.declarations import built_in_patches
from compat_patches.engine.registry import registry
from tests import bystanders

PATCHES = [patch for patch, _ in built_in_patches()]
# For the targets that are patterns.
EXAMPLES = ["src.triton_kernels", *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mixtral"))]
TARGETS = list(dict.fromkeys([*EXAMPLES, *(name for patch in PATCHES for name in patch.fixes if "*" not in name)]))


def patches_first(folder):
    _import_targets(folder)
    Path(folder, "first.json").write_text(json.dumps({"patches first": _observe()}))


def libraries_first(folder):
    # Some libraries cannot be imported at all without a patch.
    _apply_without(*(patch.id for patch in PATCHES if not patch.during_import))
    modules = _import_targets(folder)
    undo()
    gc.freeze()  # so that the engine's search for models is quick
    upstream, seen = _attributes(modules), {}

    def record(step):
        now = _attributes(modules)
        changed = [name for name in {*upstream, *now} if upstream.get(name, ...) is not now.get(name, ...)]
        seen[step] = {**_observe(), "changed": sorted(changed)}

    _apply_without()
    record("libraries first")
    apply()
    record("applied twice")
    with bystanders.left_unsearched():
        for patch in PATCHES:
            _apply_without(patch.id)
            record(f"without {patch.id}")
        _apply_without()
    undo()
    record("undone")
    apply()
    for module in modules:
        importlib.reload(module)
    record("reloaded")
    Path(folder, "second.json").write_text(json.dumps(seen))


def _apply_without(*ids):
    os.environ["COMPAT_PATCHES_DISABLE"] = ",".join(ids)
    apply()


def _import_targets(folder):
    Path(folder, "src").mkdir(exist_ok=True)
    shutil.copy(Path(__file__).parent / "patches/offloading_look_alike.py", Path(folder, "src/triton_kernels.py"))
    sys.path.insert(0, folder)
    for name in TARGETS:
        with contextlib.suppress(ImportError):  # no release has every target
            importlib.import_module(name)
    return [module for name, module in list(sys.modules.items()) if name in TARGETS]


def _name(owner):
    return f"{owner.__module__}.{owner.__qualname__}" if isinstance(owner, type) else owner.__name__


def _attributes(modules):
    """The modules' functions and classes, and everything in those classes, without asking the engine."""
    found = {}
    for module in modules:
        for name, value in list(vars(module).items()):
            if callable(value):
                found[f"{module.__name__}.{name}"] = value
            if isinstance(value, type):
                found.update({f"{_name(value)}.{name}": member for name, member in vars(value).items()})
    return found


def _observe():
    seen = {patch_id: {"state": state, "reason": reason, "edits": []} for patch_id, state, reason in status()}
    for installation in registry._installations:
        live = [edit for edit in installation.edits if _is_live(edit)]
        seen[installation.patch.id]["edits"] = sorted(f"{_name(edit.owner)}.{edit.name}" for edit in live)
    return seen


def _is_live(edit):
    """Whether a caller who looks the name up today reaches the edit."""
    owner = edit.owner
    if isinstance(owner, type):
        owner = getattr(sys.modules[owner.__module__], owner.__name__, owner)
    current, ours = (getattr(value, "__func__", value) for value in (vars(owner).get(edit.name), edit.after))
    while current is not ours and hasattr(current, "__wrapped__"):
        current = current.__wrapped__
    return current is ours
