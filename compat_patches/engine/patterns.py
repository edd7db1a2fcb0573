"""Names with `*` in them."""

from __future__ import annotations


def matches(name: str, pattern: str) -> bool:
    """This runs on every import. fnmatch would compile a regular expression for each pattern at start-up."""
    first, *rest = pattern.split("*")
    if not rest or not name.startswith(first):
        return name == pattern
    position = len(first)
    for part in rest[:-1]:
        position = name.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return name[position:].endswith(rest[-1])
