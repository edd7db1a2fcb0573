"""What the commands share: text that fits the terminal, and errors of one line."""

from __future__ import annotations

import shutil
import textwrap


class CommandError(Exception):
    """Printed as one line. The exit code is 2 where the user's arguments are at fault."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def wrapped(text: str, indent: int = 0) -> str:
    """Ids and links stay whole, so that they can be copied."""
    return textwrap.fill(
        text,
        width=shutil.get_terminal_size((100, 24)).columns,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 4 if indent else 0),
        break_long_words=False,
        break_on_hyphens=False,
    )
