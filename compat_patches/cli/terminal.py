"""What the commands share: text that fits the terminal, errors of one line, and streams that may be closed or full."""

from __future__ import annotations

import io
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from ..engine.messages import printable


class CommandError(Exception):
    """Printed as one line. The exit code is 2 where the user's arguments are at fault."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class _ClosedOutput(io.StringIO):
    def write(self, text: str) -> int:
        raise CommandError("standard output is closed", 1)


@contextmanager
def usable_streams() -> Iterator[None]:
    """Python gives None for a stream that was closed when it started."""
    sys.stdout, sys.stderr = sys.stdout or _ClosedOutput(), sys.stderr or io.StringIO()
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            _abandon(sys.stdout)
            raise


def complain(message: str) -> None:
    try:
        print("compat-patches:", *map(printable, message.split()), file=sys.stderr, flush=True)
    except OSError:
        _abandon(sys.stderr)


def _abandon(stream: TextIO) -> None:
    """Python flushes once more as it exits, and would report that failure too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def wrapped(text: str, indent: int = 0) -> str:
    return _filled(text, " " * indent, indent + 4 if indent else 0)


def labelled(label: str, lines: list[str], margin: int) -> str:
    """The label stands in the margin, beside the first line."""
    starts = [label, *[""] * len(lines)]
    return "\n".join(_filled(line, start.ljust(margin), margin + 2) for start, line in zip(starts, lines))


def _filled(text: str, start: str, later_indent: int) -> str:
    """Ids and links stay whole, so that they can be copied."""
    return textwrap.fill(
        " ".join(map(printable, re.split(r"[\t\n]", text))),
        width=shutil.get_terminal_size((100, 24)).columns,
        initial_indent=start,
        subsequent_indent=" " * later_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
