"""The list of all kernels, which the self-check, `verify --kernels` and the tests share. ops/norm.py is an example.

A kernel is registered with two functions:

    check(trial)    launches one variant on sample inputs, and says what the results must be. See trial.py.
    examples(gpu)   the variants that stand for all, when there is no model to ask for one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...device import GpuInfo
from .compiled import CompiledKernel
from .trial import Trial

Check = Callable[[Trial], None]
Examples = Callable[[GpuInfo], Iterable[CompiledKernel]]


class Entry(NamedTuple):
    check: Check
    examples: Examples


entries: dict[str, Entry] = {}  # by the kernel's name


def register(kernel: Any, examples: Examples) -> Callable[[Check], Check]:
    """Decorates the kernel's check. The kernel may be given by its name."""

    def with_check(check: Check) -> Check:
        entries[kernel if isinstance(kernel, str) else kernel.fn.__name__] = Entry(check, examples)
        return check

    return with_check
