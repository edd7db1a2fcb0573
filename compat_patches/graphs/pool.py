"""The memory that graphs work in."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .. import torch_internals

PoolId = tuple[int, int]


class MemoryPool:
    """A private pool of torch's allocator. Its memory stays mapped while this object lives.

    Graphs that share it overwrite each other's intermediate results, so their replays must not overlap.
    """

    def __init__(self) -> None:
        self.nbytes = 0  # an estimate: other threads may allocate while it is measured
        self._id: PoolId | None = None
        self._uses: list[tuple[int, PoolId]] = []  # the allocator counts them
        weakref.finalize(self, _release, self._uses).atexit = False

    @contextmanager
    def serving(self, device: torch.device) -> Iterator[None]:
        """Takes the allocations of this GPU's current stream."""
        self._id = self._id or torch.cuda.graph_pool_handle()
        reserved = torch.cuda.memory_reserved(device)
        with torch.cuda.device(device):
            torch_internals.begin_pool(device.index, self._id)
        try:
            self._uses.append((device.index, self._id))
            yield
        finally:
            torch_internals.end_pool(device.index, self._id)
            self.nbytes += max(torch.cuda.memory_reserved(device) - reserved, 0)


def _release(uses: list[tuple[int, PoolId]]) -> None:
    for use in uses:
        torch_internals.release_pool(*use)
