"""This machine, the versions found and each patch's state, as data or as text."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import platform
import warnings
from typing import Any

from .. import __version__
from ..engine.declarations import declared_patches
from ..engine.registry import registry
from ..engine.versions import PACKAGES, installed_version, ranges
from ..record import APPLIED, UNRECOGNISED, WAITING, Status
from . import machine
from .enable import pth_file
from .terminal import wrapped

SCHEMA = 1


def collect() -> dict[str, Any]:
    statuses = _settled_statuses()
    gpus, gpu_problem = _gpus()
    packages = [*PACKAGES, *(affected.package for affected in ranges().values() if affected.package)]
    return {
        "schema": SCHEMA,
        "version": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "enabled": os.path.exists(pth_file()),
        "variables": {name: value for name, value in sorted(os.environ.items()) if name.startswith("COMPAT_PATCHES")},
        "packages": {package: installed_version(package) for package in packages},
        "gpus": gpus,
        "gpu_problem": gpu_problem,
        "kernels": machine.kernels(statuses),
        "patches": [status._asdict() for status in statuses],
    }


def render(report: dict[str, Any]) -> str:
    """Each entry says what it is about, so the text survives a paste that drops the indentation."""
    gpus = [
        f"cuda:{index}: {gpu['name']}, capability {gpu['capability']}, {gpu['memory_gib']} GiB"
        for index, gpu in enumerate(report["gpus"])
    ]
    sections = {
        f"compat-patches {report['version']}": [
            f"Python {report['python']} on {report['platform']}",
            *(["enabled at every start of Python"] if report["enabled"] else []),
            *(f"{name}={value}" for name, value in report["variables"].items()),
        ],
        "Packages": [f"{name:<13} {version or 'not installed'}" for name, version in report["packages"].items()],
        "GPUs": gpus or [report["gpu_problem"] or "torch sees none"],
        "Kernels": [f"{row['format']} through {row['route']}: {row['kernel']}" for row in report["kernels"]],
        "Patches": [f"{patch['id']}: {patch['state']} ({patch['reason']})" for patch in report["patches"]],
    }
    return "\n\n".join("\n".join([title, *(wrapped(line, 2) for line in lines)]) for title, lines in sections.items())


def _settled_statuses() -> list[Status]:
    """Imports what the patches wait for. Only then is its structure known, or a version that has no metadata."""
    unsettled = {status.id for status in registry.status() if status.state in (WAITING, UNRECOGNISED)}
    errors = {patch.id: _import_targets(list(patch.fixes)) for patch, _ in declared_patches() if patch.id in unsettled}
    statuses = []
    for status in registry.status():
        error = errors.get(status.id) if status.state in (WAITING, APPLIED, UNRECOGNISED) else None
        statuses.append(status._replace(reason=f"{status.reason}; {error}") if error else status)
    return statuses


def _gpus() -> tuple[list[dict[str, Any]], str | None]:
    """With the reason, if they cannot be listed. A broken torch or driver is just when a report is wanted."""
    problem = _import_quietly("torch") if installed_version("torch") else "torch is not installed"
    try:
        return ([], f"unknown, because {problem}") if problem else (machine.gpus(), None)
    except Exception as error:
        return [], f"unknown, because of {_one_line(error)}"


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
        except (Exception, SystemExit) as error:
            return f"importing {module} fails here with {_one_line(error)}"
    return None


def _one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
