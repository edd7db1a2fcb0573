"""The COMPAT_PATCHES* variables. A value that cannot be read gets one warning, and the default stands."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping

from .messages import warn_once
from .tuples import NamedTuple

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import TypeVar

    _T = TypeVar("_T")

_SWITCH = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)
_KERNELS = {name: name for name in ("auto", "triton", "torch", "upstream")}
_LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}
_LOG = _LEVELS | {str(level): level for level in _LEVELS.values()} | {k: 20 if on else 30 for k, on in _SWITCH.items()}


class Settings(NamedTuple):
    enabled: bool
    disabled: frozenset[str]
    forced: frozenset[str]
    kernels: str
    strict: bool
    log_level: int | None


class _Active:
    """What the layers need to know of the settings while they run. `apply()` sets it, and `undo()` resets it."""

    kernels = "auto"
    strict = False


active = _Active()


def read_settings(ids: Collection[str]) -> Settings:
    return Settings(
        enabled=_choice("COMPAT_PATCHES", _SWITCH, True),
        disabled=_selection("COMPAT_PATCHES_DISABLE", ids),
        forced=_selection("COMPAT_PATCHES_FORCE", ids),
        kernels=_choice("COMPAT_PATCHES_KERNELS", _KERNELS, "auto"),
        strict=_choice("COMPAT_PATCHES_STRICT", _SWITCH, False),
        log_level=_choice("COMPAT_PATCHES_LOG", _LOG, None),
    )


def _choice(variable: str, choices: Mapping[str, _T], default: _T) -> _T:
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in choices:
        warn_once(f"{variable}={value} is ignored; the nearest valid value is {nearest(value, choices)}")
    return choices.get(value, default)


def _selection(variable: str, ids: Collection[str]) -> frozenset[str]:
    selected: set[str] = set()
    for pattern in os.environ.get(variable, "").lower().replace(",", " ").split():
        import fnmatch

        found = fnmatch.filter(ids, pattern)
        if not found:
            warn_once(f"{variable} names {pattern}, which matches no patch; the nearest is {nearest(pattern, ids)}")
        selected.update(found)
    return frozenset(selected)


def nearest(value: str, valid: Collection[str]) -> str:
    import difflib

    return difflib.get_close_matches(value, list(valid), n=1, cutoff=0)[0]
