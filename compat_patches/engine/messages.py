"""Warnings and the log. `logging` is slow to import, so it loads with the first message."""

from __future__ import annotations

import sys
import warnings

_HANDLER = "COMPAT_PATCHES_LOG"
_warned: set[str] = set()
_notes: dict[str, str] = {}


def printable(text: str) -> str:
    """Text from a checkpoint may hold control characters, which a terminal would obey. They become escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def warn_once(text: str) -> None:
    if text in _warned:
        return
    _warned.add(text)
    try:
        warnings.warn(f"compat_patches: {text}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:  # `-W error` must not turn our warning into a failed import
        print(warning, file=sys.stderr)


def summary_of(error: BaseException) -> str:
    """Its type, and the first line of its message."""
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def set_log_level(level: int | None) -> None:
    """Without a level, the application's own logging configuration decides."""
    if level is None and "logging" not in sys.modules:
        return
    import logging

    logger = logging.getLogger("compat_patches")
    for handler in [handler for handler in logger.handlers if handler.name == _HANDLER]:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True
    if level is not None:
        handler = logging.StreamHandler()
        handler.name = _HANDLER
        handler.setFormatter(logging.Formatter("compat_patches: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False


def note(topic: str, text: str) -> None:
    """Logs a decision, unless it repeats the last one on this topic. A patch's status can quote the latest."""
    if _notes.get(topic) != text:
        _notes[topic] = text
        log(text)


def latest_note(topic: str) -> str:
    return printable(_notes.get(topic, ""))


def log(text: str) -> None:
    import logging

    logging.getLogger("compat_patches").info(printable(text))
