"""For the report: what is wrong here, each with what to do about it."""

from __future__ import annotations

from collections.abc import Iterator

from ..engine.versions import is_untested, ranges
from ..record import APPLIED, DISABLED, FAILED, UNRECOGNISED, WAITING, Status
from .survey import Survey

_REQUIRED = ("torch", "transformers", "accelerate")
_REPLACED = ("awq", "auto_gptq", "gptqmodel")  # by our loader and our solver
_MOST_NAMED = 3


def problems(found: Survey) -> list[str]:
    return [*_of_libraries(found), *filter(None, [found.idle_gpu]), *_of_patches(found.statuses), *_untested(found)]


def _of_libraries(found: Survey) -> Iterator[str]:
    if found.crash:
        yield f"{found.crash}. Reinstall that library"
    for module, failure in found.failures.items():
        spare = ", or uninstall it: models load without it" if module in _REPLACED else ""
        yield f"{failure}. Install a release that fits the others{spare}"
    if missing := [package for package in _REQUIRED if not found.packages[package]]:
        yield f"no model can load without these: pip install {' '.join(missing)}"
    if found.gpu_problem and found.packages["torch"] and not found.crash and "torch" not in found.failures:
        yield f"the GPUs are {found.gpu_problem}. Check the driver with nvidia-smi"


def _of_patches(statuses: list[Status]) -> Iterator[str]:
    off = [status.id for status in statuses if status.state == DISABLED]
    if len(off) == len(statuses):
        yield "every patch is off. Unset COMPAT_PATCHES and COMPAT_PATCHES_DISABLE"
    elif off:
        yield f"turned off: {_some(off)}. Unset COMPAT_PATCHES_DISABLE"
    by_reason: dict[tuple[str, str], list[str]] = {}
    for status in statuses:
        if status.state in (FAILED, UNRECOGNISED):
            by_reason.setdefault((status.state, status.reason), []).append(status.id)
    for (state, reason), ids in by_reason.items():
        yield f"not on: {_some(ids)} ({state}: {reason}). `compat-patches explain {ids[0]}` says what that costs"


def _untested(found: Survey) -> Iterator[str]:
    in_use = (ranges()[status.id] for status in found.statuses if status.state in (APPLIED, WAITING))
    newer = {
        affected.package: f"{affected.package} {version} (tested up to {affected.tested})"
        for affected in in_use
        if (version := found.packages.get(affected.package or "")) and is_untested(affected, version)
    }
    if newer:
        yield f"untested: {', '.join(newer.values())}. `compat-patches verify` checks the patches here"


def _some(ids: list[str]) -> str:
    more = len(ids) - _MOST_NAMED
    return ", ".join(ids[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
