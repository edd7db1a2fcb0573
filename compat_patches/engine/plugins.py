"""Patches that other packages declare in the entry-point group `compat_patches`."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Collection, Iterator

from ..record import FAILED, Patch, Range, Status

_SECTION = b"[compat_patches]"


def load_plugins(taken: Collection[str]) -> tuple[list[tuple[Patch, str]], list[Status]]:
    """Each patch with the package that declares it, and a status for each plugin that could not be loaded."""
    declared: list[tuple[Patch, str]] = []
    broken = []
    for name, reference in sorted(set(_entry_points())):
        try:
            declared += _load(reference, {*taken, *(patch.id for patch, _ in declared)})
        except (Exception, SystemExit) as error:
            reason = f"{type(error).__name__} while loading {reference}: {error}"
            broken.append(Status(f"plugin.{name.lower()}", FAILED, reason))
    return declared, broken


def _entry_points() -> Iterator[tuple[str, str]]:
    """Importing `importlib.metadata` alone would take twice as long as our whole import may."""
    for file in _entry_point_files():
        try:
            with open(file, "rb", buffering=0) as stream:
                section = stream.read().partition(_SECTION)[2].partition(b"\n[")[0]
        except OSError:
            continue
        for line in section.decode(errors="replace").splitlines():
            name, _, reference = line.partition("=")
            if reference:
                yield name.strip(), reference.partition("[")[0].strip()


def _entry_point_files() -> Iterator[str]:
    for folder in sys.path:
        try:
            names = os.listdir(folder or ".")
        except (OSError, TypeError):
            continue
        for name in names:
            if name[-10:] == ".dist-info" or name[-9:] == ".egg-info":
                yield f"{folder or '.'}/{name}/entry_points.txt"


def _load(reference: str, taken: set[str]) -> list[tuple[Patch, str]]:
    module_name, _, attribute = map(str.strip, reference.partition(":"))
    module = importlib.import_module(module_name)
    spec = module.__spec__
    if spec and spec.loader and getattr(spec, "_initializing", False):
        # It is the plugin that is importing us, and its declarations are still to come. Read them from a copy.
        from importlib.util import module_from_spec

        module = module_from_spec(spec)
        spec.loader.exec_module(module)
    if not module.__package__:
        raise ValueError(f"{module_name} must be in a package, where its fixes can be found")
    patches = list(getattr(module, attribute or "PATCHES"))
    for patch in patches:
        _check(patch, taken)
        taken.add(patch.id)
    return [(patch, module.__package__) for patch in patches]


def _check(patch: object, taken: Collection[str]) -> None:
    """Refuses what would break the engine or a command, rather than only this patch."""
    if not isinstance(patch, Patch):
        raise TypeError(f"expected a tuple of Patch records, and found a {type(patch).__name__} in it")
    if patch.id in taken:
        raise ValueError(f"the id {patch.id} is taken")
    if not isinstance(patch.id, str) or "." not in patch.id or patch.id.lower().split() != [patch.id]:
        raise ValueError(f"the id {patch.id!r} does not read library.what-it-does, in lower case")
    if not isinstance(patch.fixes, dict) or not patch.fixes or not isinstance(patch.releases, Range):
        raise TypeError(f"{patch.id} needs a dict as `fixes` and a Range as `releases`")
    for field in ("fixes", "errors", "clues"):
        texts = getattr(patch, field)
        if isinstance(texts, str) or not all(isinstance(text, str) and text.strip("* ") for text in texts):
            raise TypeError(f"`{field}` of {patch.id} must hold strings, each with more than `*` in it")
    if not all(value is None or isinstance(value, str) for value in patch.releases):
        raise TypeError(f"`releases` of {patch.id} must hold strings")
