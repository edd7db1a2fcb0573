"""A model's captured steps between their uses, within a budget of memory."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable

import torch

from ..graphs.pool import MemoryPool
from .step import Step

_MAX_STEPS = 32
_MAX_PER_KEY = 4  # states of the model, such as adapters. A lookup may have to check each
_VISITS_PER_LOOK = 16
_MIN_BUDGET = 128 << 20
_SHARE_OF_MEMORY = 1 / 16  # of what the process has allocated, which is mostly weights
_SHARE_OF_THE_CARD = 1 / 40  # a model and its decoder each have such a budget


class IdleSteps:
    """All of them work in one memory pool, which is freed with the last."""

    def __init__(self) -> None:
        self.pool = MemoryPool()
        self.is_steady = False  # whether the model was as at the call before, when that was last looked at
        self._lock = threading.RLock()  # the death of a weight can interrupt any line
        self._approved = self._visits = 0
        self._kept: list[tuple[Hashable, Step]] = []  # the most recently used first

    def __contains__(self, key: Hashable) -> bool:
        return any(its_key == key for its_key, _ in self._kept)

    def take(self, key: Hashable, is_right: Callable[[Step], bool]) -> Step | None:
        """One that is still right for the model. The others stay, since the model may change back."""
        with self._lock:
            self._kept = [each for each in self._kept if each[1].state.is_alive()]
            steps = [step for its_key, step in self._kept if its_key == key]
            found = next(filter(is_right, steps), None)
            self.is_steady = steps[:1] == [found]
            self._kept = [each for each in self._kept if each[1] is not found]
            return found

    def keep(self, key: Hashable, step: Step) -> None:
        step.unload()
        step.state.call_when_moved(functools.partial(_clear, weakref.ref(self)))
        with self._lock:
            surplus = [its_step for its_key, its_step in self._kept if its_key == key][_MAX_PER_KEY - 1 :]
            kept = [each for each in ((key, step), *self._kept) if each[1] not in surplus and each[1].state.is_alive()]
            del kept[_MAX_STEPS:]
            while kept and self._is_too_much(self.pool.nbytes + sum(step.nbytes for _, step in kept)):
                kept.pop()
            self._kept = kept
            if not kept:
                self.clear()

    def clear(self) -> None:
        self._kept, self.pool = [], MemoryPool()

    def _is_too_much(self, nbytes: int) -> bool:
        """Asking torch about memory is slow, and a user's loop comes here at each step."""
        self._visits += 1
        if (nbytes != self._approved or self._visits % _VISITS_PER_LOOK == 0) and _is_too_much(nbytes):
            return True
        self._approved = nbytes
        return False


def _clear(owner: weakref.ref[IdleSteps]) -> None:
    if (steps := owner()) is not None:
        steps.clear()


def _is_too_much(nbytes: int) -> bool:
    if nbytes <= _MIN_BUDGET:
        return False
    allocated = {
        index: own for index in range(torch.cuda.device_count()) if (own := torch.cuda.memory_allocated(index))
    }
    cards = sum(torch.cuda.get_device_properties(index).total_memory for index in allocated)
    free = sum(torch.cuda.mem_get_info(n)[0] + torch.cuda.memory_reserved(n) - own for n, own in allocated.items())
    return bool(nbytes > min(_SHARE_OF_MEMORY * sum(allocated.values()), _SHARE_OF_THE_CARD * cards, free))
