"""Finds the patches for a pasted error.

Many messages, such as "Expected all tensors to be on the same device", have causes that we do not
fix. So a match is sure only if the traceback that leads to the message passes through a library
that the patch changes, and holds one of the patch's clues.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..record import Patch

_HEADER = "traceback (most recent call last)"
_FRAME = re.compile(r'\.py"?(?:, line |:)\d+\b(?!: \w*warning)')  # as Python, IPython, pytest and rich write one
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|[│┃]")  # colours, and the sides of rich's boxes
_LONGEST_GAP = 200  # characters that one `*` may stand for


class Evidence(enum.IntEnum):
    CONTRARY = 0  # the traceback leads elsewhere
    MESSAGE = 1  # there is no traceback
    TRACEBACK = 2


class Match(NamedTuple):
    """Sorts by how well the patch fits."""

    evidence: Evidence
    passes_through_fix: bool
    message_length: int
    outermost: int  # a library that calls another says more about the fault than the one that it calls


def find_matches(text: str, patches: Iterable[Patch]) -> dict[str, Match]:
    """Each traceback of a log is judged alone."""
    text = _plain(text)
    first, *rest = text.split(_HEADER)
    tracebacks = {first, *(_HEADER + traceback for traceback in rest)}
    found = {}
    for patch in patches:
        messages = [message for message in map(_plain, patch.errors) if _find(message, text) >= 0]
        matches = [
            _weigh(patch, message, traceback)
            for message in messages
            for traceback in tracebacks
            if _find(message, traceback) >= 0
        ]
        if matches:
            found[patch.id] = max(matches)
    return found


def _weigh(patch: Patch, message: str, traceback: str) -> Match:
    libraries = [module.lower().lstrip("*.").partition(".") for module in patch.fixes]
    in_library = any((f"/{name}/" if dot else f"/{name}") in traceback for name, dot, _ in libraries)
    if in_library and (not patch.clues or any(_find(_plain(clue), traceback) >= 0 for clue in patch.clues)):
        evidence = Evidence.TRACEBACK
    else:
        has_frames = traceback.startswith(_HEADER) or _FRAME.search(traceback)
        evidence = Evidence.CONTRARY if has_frames else Evidence.MESSAGE
    files = [f"/{module.lstrip('*.').replace('.', '/')}.py".lower() for module in patch.fixes]
    frames = [position for file in files if (position := _find(file, traceback)) >= 0]
    return Match(evidence, bool(frames), len(message), -min(frames, default=0))


def _plain(text: str) -> str:
    """Without what pasting changes: colours, line wrapping, letter case and the direction of slashes."""
    return " ".join(_DECORATION.sub("", text).lower().replace("\\", "/").split())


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
