"""At every step, the scheduler lists the slot of each token that any request has. Python takes 0.1 us for each.

For 32 requests of 1,500 tokens that is longer than a replay. So here Python lists only the pages.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..._shared.scoped import substituted


@contextmanager
def listed_by_page(inputs: Any) -> Iterator[None]:
    """Around `prepare_batch_tensors`, for a cache with full attention only. `inputs` ends up as it would without."""
    cache, extend = inputs.cache, inputs.cache.extend_read_and_write_indices
    allocators = vars(cache).get("cache_allocators")
    page = next(iter(allocators.values())).tokens_per_page if allocators else cache.block_size
    first_slots: list[int] = []
    sizes: list[int] = []

    def extend_by_page(request: str, past: int, new: int, read: object, written: list[list[int]]) -> None:
        extend(request, past, new, None, written)
        for position in range(0, past + new, page) if read is not None else ():
            extend(request, position, 1, None, [first_slots])
            sizes.append(min(page, past + new - position))

    with substituted(cache, extend_read_and_write_indices=extend_by_page):
        yield
    if sizes:
        ends = np.cumsum(sizes)
        slots = np.repeat(np.array(first_slots) - ends + sizes, sizes) + np.arange(ends[-1])
        inputs.read_index_storage[0, : len(slots)].copy_(torch.from_numpy(slots))
        inputs.true_read_sizes[0] = len(slots)
