"""`NamedTuple` for the modules that load at start-up, where importing `typing` would take most of our time."""

from __future__ import annotations

from collections import namedtuple

__all__ = ["NamedTuple"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NamedTuple
else:

    class _FromAnnotations(type):
        """Supports fields, their defaults and a docstring, but no methods."""

        def __new__(cls, name, bases, namespace):
            fields = namespace["__annotations__"]
            defaults = [namespace[field] for field in fields if field in namespace]
            record = namedtuple(name, fields, defaults=defaults, module=namespace["__module__"])
            record.__doc__ = namespace.get("__doc__", record.__doc__)
            return record

    NamedTuple = type.__new__(_FromAnnotations, "NamedTuple", (), {})
