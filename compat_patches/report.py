"""The versions found and each patch's state, as data or as text."""

from __future__ import annotations

import contextlib
import importlib
import io
import shutil
import textwrap
import warnings
from typing import Any

from .record import APPLIED, WAITING
from .registry import declared_patches, registry
from .versions import PACKAGES, installed_version

SCHEMA = 1


def collect() -> dict[str, Any]:
    """Imports what the patches wait for, because only then is their structure known."""
    waiting = {status.id for status in registry.status() if status.state == WAITING}
    errors = {patch.id: _import_targets(list(patch.fixes)) for patch, _ in declared_patches() if patch.id in waiting}
    patches = []
    for status in registry.status():
        error = errors.get(status.id) if status.state in (WAITING, APPLIED) else None
        patches.append(status._replace(reason=f"{status.reason}; {error}") if error else status)
    return {
        "schema": SCHEMA,
        "packages": {package: installed_version(package) for package in PACKAGES},
        "patches": [status._asdict() for status in patches],
    }


def _import_targets(modules: list[str]) -> str | None:
    """Why the patch's main target cannot be imported, if so. Other targets are absent from some releases."""
    if "*" in modules[0]:
        return None
    errors = [_import_quietly(module) for module in modules if "*" not in module]
    return errors[0]


def _import_quietly(module: str) -> str | None:
    noise = io.StringIO()
    with contextlib.redirect_stdout(noise), contextlib.redirect_stderr(noise), warnings.catch_warnings():
        try:
            importlib.import_module(module)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            return f"importing {module} fails here with {type(error).__name__}: {first_line}"
    return None


def render(report: dict[str, Any]) -> str:
    width = max(shutil.get_terminal_size().columns, 40)
    lines = ["Packages"]
    lines += [f"  {name:<14}{version or 'not installed'}" for name, version in report["packages"].items()]
    lines += ["", "Patches"]
    for patch in report["patches"]:
        lines.append(f"  {patch['id']}: {patch['state']}")
        lines += textwrap.wrap(patch["reason"], width, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
