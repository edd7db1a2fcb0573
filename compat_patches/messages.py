"""Warnings and the log. `logging` is slow to import, so it loads with the first message."""

from __future__ import annotations

import sys
import warnings

_warned: set[str] = set()
_log_level: int | None = None


def warn_once(text: str) -> None:
    if text in _warned:
        return
    _warned.add(text)
    try:
        warnings.warn(f"compat_patches: {text}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:  # `-W error` must not turn our warning into a failed import
        print(warning, file=sys.stderr)


def set_log_level(level: int | None) -> None:
    global _log_level
    _log_level = level


def log(text: str) -> None:
    import logging

    logger = logging.getLogger("compat_patches")
    if _log_level is not None:
        logger.setLevel(_log_level)
        if not logger.handlers:
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("compat_patches: %(message)s"))
            logger.addHandler(handler)
            logger.propagate = False
    logger.info(text)
