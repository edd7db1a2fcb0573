"""Lets a trial run collect the variants that it would have to compile, so that they are compiled side by side."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .compiled import CompiledKernel
from .launcher import Device

Wanted = dict[Device, list[CompiledKernel]]

_wanted: ContextVar[Wanted | None] = ContextVar("wanted", default=None)


@contextmanager
def postponing() -> Iterator[Wanted]:
    """Inside, slower kernels that are already there do the work. The wanted ones are loaded at the end."""
    wanted: Wanted = defaultdict(list)
    token = _wanted.set(wanted)
    try:
        yield wanted
    finally:
        _wanted.reset(token)
    for device, variants in wanted.items():
        device.try_load(variants)


def is_postponed(device: Device, variant: CompiledKernel) -> bool:
    """Ask only for a variant that something else can stand in for."""
    if (wanted := _wanted.get()) is None or variant.is_built or variant.failure:
        return False
    wanted[device].append(variant)
    return True
