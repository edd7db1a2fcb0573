"""Threads that decode with one model take turns of many steps.

Side by side they would hand Python's lock to and fro at each of torch's calls, and each would need a graph of its own.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

_TURN = 0.1  # seconds
_PATIENCE = 2.0  # seconds beyond its end. A capture may take that long


class Turns:
    """They only save time. Nothing relies on them to be right, so a stalled turn is simply taken over."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[int] = deque()  # it is the turn of the first thread
        self._turn_ends = 0.0

    def before_step(self, let_go: Callable[[], None]) -> None:
        """`let_go` is called before another thread goes on."""
        own = threading.get_ident()
        with self._changed:
            if self._line and self._line[0] == own and (len(self._line) == 1 or time.monotonic() < self._turn_ends):
                return
        let_go()
        self.leave()
        with self._changed:
            self._line.append(own)
            while self._line[0] != own:
                turn = self._turn_ends
                if not self._changed.wait(_TURN + _PATIENCE) and turn == self._turn_ends and self._line[0] != own:
                    self._line.popleft()
                    self._turn_ends = time.monotonic()
                    self._changed.notify_all()
            self._turn_ends = time.monotonic() + _TURN

    def leave(self) -> None:
        with self._changed:
            if threading.get_ident() in self._line:
                self._line.remove(threading.get_ident())
                self._changed.notify_all()
