"""A model's captured steps between their uses, within a budget of memory."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Hashable

import torch

from ..graphs.pool import MemoryPool
from .step import Step

_MAX_STEPS = 32
_MAX_PER_KEY = 4  # states of the model, such as adapters. A lookup may have to check each
_MIN_BUDGET = 128 << 20
_SHARE_OF_MEMORY = 1 / 16  # of what the process has allocated, which is mostly weights


class IdleSteps:
    """All of them work in one memory pool, which is freed with the last."""

    def __init__(self) -> None:
        self.pool = MemoryPool()
        self._lock = threading.RLock()  # the death of a weight can interrupt any line
        self._kept: list[tuple[Hashable, Step]] = []  # the most recently used first

    def take(self, key: Hashable) -> Step | None:
        """One that is still right for the model. The others stay, since the model may change back."""
        with self._lock:
            self._kept = [each for each in self._kept if each[1].state.is_alive()]
            found = next((step for its_key, step in self._kept if its_key == key and step.state.is_current()), None)
            self._kept = [each for each in self._kept if each[1] is not found]
            return found

    def keep(self, key: Hashable, step: Step) -> None:
        step.unload()
        step.state.call_when_moved(functools.partial(_clear, weakref.ref(self)))
        with self._lock:
            surplus = [its_step for its_key, its_step in self._kept if its_key == key][_MAX_PER_KEY - 1 :]
            kept = [each for each in ((key, step), *self._kept) if each[1] not in surplus and each[1].state.is_alive()]
            del kept[_MAX_STEPS:]
            while kept and _is_too_much(self.pool.nbytes + sum(step.nbytes for _, step in kept)):
                kept.pop()
            self._kept = kept
            if not kept:
                self.clear()

    def clear(self) -> None:
        self._kept, self.pool = [], MemoryPool()


def _clear(owner: weakref.ref[IdleSteps]) -> None:
    if (steps := owner()) is not None:
        steps.clear()


def _is_too_much(nbytes: int) -> bool:
    allocated = map(torch.cuda.memory_allocated, range(torch.cuda.device_count()))
    return nbytes > _MIN_BUDGET and nbytes > _SHARE_OF_MEMORY * sum(allocated)
