"""Splits pasted text into the errors that it holds, so that no warning or earlier line is taken for part of one."""

from __future__ import annotations

import re
from typing import NamedTuple

_HEADER = re.compile(r"Traceback\s+\(most\s+recent\s+call\s+last\)", re.IGNORECASE)
_FRAME = re.compile(r'\.py"?(?:,\s+line\s+|:)\d+\b(?!: \w*Warning)')  # as Python, IPython, pytest and rich write one
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|[│┃]")  # colours, and the sides of rich's boxes
_EXCEPTION = re.compile(r"(?<!raise )(?<!except )\b\w{0,60}(?:Error|Exception|StopIteration|Interrupt)(?::|$)", re.M)
_LOG_LINE = re.compile(r"^.{0,200}?(?:Warning:|\b(?:WARNING|INFO|DEBUG)\b).*", re.MULTILINE)
_CHAINED = re.compile(r"another exception occurred|direct cause of the following exception")
_LONGEST_MESSAGE = 1000  # characters
_LAUNCHERS = ("childfailederror", "calledprocesserror")  # which only say that the real script failed


class Failure(NamedTuple):
    """An exception with those that it was chained to. The texts are `plain`."""

    frames: str  # empty if only the message was pasted
    callers: str  # the same without the innermost frame
    messages: str  # with the statement that raised each, which is all that an `assert` says


def failures_in(text: str) -> list[Failure]:
    """In the log's order. Text without a traceback counts as one message."""
    text = _DECORATION.sub("", text).replace("\r", "")
    before, *tracebacks = _HEADER.split(text)
    if not tracebacks:
        tail = _LOG_LINE.sub("", before)  # a traceback whose first line was left out
        return [_failure([tail]) if _FRAME.search(tail) else Failure("", "", plain(text))]
    chains: list[list[str]] = []
    for previous, traceback in zip([before, *tracebacks], tracebacks):
        if not chains or not _CHAINED.search(plain(previous[-400:])):
            chains.append([])
        chains[-1].append(traceback)
    failures = [_failure(chain) for chain in chains]
    return [each for each in failures if not any(name in each.messages for name in _LAUNCHERS)] or failures


def has_exception(text: str) -> bool:
    return bool(_HEADER.search(text) or _EXCEPTION.search(_DECORATION.sub("", text)))


def plain(text: str) -> str:
    """Without what pasting changes: line wrapping, letter case and the direction of slashes."""
    return " ".join(text.lower().replace("\\", "/").split())


def _failure(chain: list[str]) -> Failure:
    frames, callers, messages = zip(*map(_parts, chain))
    return Failure(plain(" ".join(frames)) or "?", plain(" ".join(callers)), plain(" ".join(messages)))


def _parts(traceback: str) -> tuple[str, str, str]:
    first_frame = _FRAME.search(traceback)
    exception = _EXCEPTION.search(traceback, first_frame.end() if first_frame else 0)
    frames = list(_FRAME.finditer(traceback, 0, exception.start() if exception else len(traceback)))
    innermost = frames[-1].start() if frames else 0
    start = exception.start() if exception else innermost
    line, _, rest = traceback[start : start + _LONGEST_MESSAGE].partition("\n")
    message = f"{line}\n{_LOG_LINE.split(rest, maxsplit=1)[0]}"
    return traceback[:start] if exception else traceback, traceback[:innermost], traceback[innermost:start] + message
