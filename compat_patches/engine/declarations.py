"""The `Patch` records that this package and its plugins declare. Each comes with the package that holds its fixes."""

from __future__ import annotations

import importlib

from ..record import Patch
from .plugins import load_plugins


def built_in_patches() -> list[tuple[Patch, str]]:
    root = "compat_patches.patches"
    packages = [f"{root}.{library}" for library in importlib.import_module(root).LIBRARIES]
    return [(patch, package) for package in packages for patch in importlib.import_module(package).PATCHES]


def declared_patches() -> list[tuple[Patch, str]]:
    """Our own patches, then those of plugins."""
    return [*_built_in, *plugin_patches]


_built_in = built_in_patches()
plugin_patches, broken_plugins = load_plugins(taken=[patch.id for patch, _ in _built_in])
