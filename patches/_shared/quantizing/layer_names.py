"""auto-gptq's solver is given a layer without its name. Whoever calls it lends the names, for messages."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from ..scoped import setting

_names: ContextVar[Mapping[Any, str] | None] = ContextVar("layer names", default=None)


def naming(names: Mapping[Any, str]) -> AbstractContextManager[None]:
    return setting(_names, names)


def name_of(layer: Any) -> str:
    return (_names.get() or {}).get(layer, str(layer))
