"""Makes quantized language models work, and work fast. Importing this package arms every patch."""

from __future__ import annotations

import os as _os

__version__ = "0.3.0"
__all__ = ["Patch", "Range", "apply", "status", "undo"]

# A wheel has `patches` and `version_matrix` inside this package. A checkout has them beside it.
if not _os.path.isdir(_os.path.join(__path__[0], "patches")):
    __path__.append(_os.path.dirname(__path__[0]))

from . import old_names as _old_names
from .record import Patch, Range
from .record import Status as _Status

# isort: split
from .engine.registry import registry as _registry  # loads the plugins, which import `Patch` from here


def status() -> list[_Status]:
    """Each patch's `id`, `state` and `reason` in this process."""
    return _registry.status()


def apply(model: object = None) -> None:
    """Reads the environment again and patches whatever has been imported. It is safe to call at any time.

    Pass a model whose modules `gc.freeze()` has hidden, and that accelerate hooked before the patches were on.
    """
    _registry.apply(model)


def undo() -> None:
    """Restores upstream's code, and patches nothing more until `apply()`."""
    _registry.undo()


_old_names.register()
apply()
