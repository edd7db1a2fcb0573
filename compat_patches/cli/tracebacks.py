"""Finds the patches for one error.

Many messages, such as "Expected all tensors to be on the same device", have causes that we do not
fix. So a match is sure only if the traceback that leads to the message passes through a library
that the patch changes, and holds one of the patch's clues.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from importlib.util import resolve_name
from typing import NamedTuple

from ..record import Patch
from .logs import Failure, plain

_LONGEST_GAP = 200  # characters that one `*` may stand for
_NO_FAULT_OF_THE_CODE = ("out of memory", "memoryerror", "keyboardinterrupt", "no space left")


class Evidence(enum.IntEnum):
    CONTRARY = 0  # the traceback leads elsewhere, or shows that the patch was on
    MESSAGE = 1  # there is no traceback
    PLACE = 2  # an unknown message, from code that the patch makes needless
    TRACEBACK = 3


class Match(NamedTuple):
    """Sorts by how well the patch fits."""

    evidence: Evidence
    passes_through_fix: bool
    message_length: int
    outermost: int  # a library that calls another says more about the fault than the one that it calls
    caveat: str


def find_matches(failure: Failure, declared: Iterable[tuple[Patch, str]]) -> dict[str, Match]:
    found = {}
    for patch, package in declared:
        matches = [_weigh(patch, error, failure) for error in patch.errors if holds(failure.messages, error)]
        is_a_fault = not any(words in failure.messages for words in _NO_FAULT_OF_THE_CODE)
        if is_a_fault and any(holds(failure.frames, place) for place in patch.places):
            matches.append(Match(Evidence.PLACE, True, 0, 0, ""))
        if matches:
            was_on = any(_file_of(fix, package) in failure.callers for fix in patch.fixes.values())
            found[patch.id] = max(matches)._replace(evidence=Evidence.CONTRARY) if was_on else max(matches)
    return found


def passes_through_patches(failure: Failure, declared: Iterable[tuple[Patch, str]]) -> bool:
    files = {_file_of(fix, package) for patch, package in declared for fix in patch.fixes.values()}
    return any(file in failure.frames for file in (*files, "/compat_patches/"))


def holds(text: str, pattern: str) -> bool:
    return _find(plain(pattern), text) >= 0


def _weigh(patch: Patch, message: str, failure: Failure) -> Match:
    libraries = [module.lower().lstrip("*.").partition(".") for module in patch.fixes]
    in_library = any((f"/{name}/" if dot else f"/{name}") in failure.frames for name, dot, _ in libraries)
    whole = f"{failure.frames} {failure.messages}"
    if in_library and (not patch.clues or any(holds(whole, clue) for clue in patch.clues)):
        evidence = Evidence.TRACEBACK
    else:
        evidence = Evidence.CONTRARY if failure.frames else Evidence.MESSAGE
    files = [f"/{module.lstrip('*.').replace('.', '/')}.py".lower() for module in patch.fixes]
    frames = [position for file in files if (position := _find(file, failure.frames)) >= 0]
    return Match(evidence, bool(frames), len(message), -min(frames, default=0), dict(patch.caveats).get(message, ""))


def _file_of(fix: str, package: str) -> str:
    """The end of its path, which is the same in a checkout and in an installation."""
    module = resolve_name(f".{fix.partition(':')[0]}", package).removeprefix("compat_patches.")
    return f"/{module.replace('.', '/')}.py".lower()


def _find(pattern: str, text: str) -> int:
    """`str.find` for a pattern with `*`. It never backtracks, so no text makes it slow."""
    first, *rest = pattern.strip("*").split("*")
    start = -1
    while (start := text.find(first, start + 1)) >= 0:
        position = start + len(first)
        for part in rest:
            position = text.find(part, position, position + _LONGEST_GAP + len(part))
            if position < 0:
                break
            position += len(part)
        else:
            return start
    return -1
