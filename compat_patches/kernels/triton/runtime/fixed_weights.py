"""Whether a product may read its weights while earlier kernels still run.

CUDA shows a dependent launch what those have written only once it has waited for them. Anyone's code may write a weight
just before it calls the layer, so only a caller that knows all the kernels of a step can vouch that none does.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_are_fixed = ContextVar("are_weights_fixed", default=False)
are_weights_fixed = _are_fixed.get


@contextmanager
def fixed_weights(are_fixed: bool = True) -> Iterator[None]:
    token = _are_fixed.set(are_fixed)
    try:
        yield
    finally:
        _are_fixed.reset(token)
