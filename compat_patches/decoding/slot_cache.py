"""A view of someone else's paged KV cache, for the sequences of one step."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ..kernels.triton.attention.table import LayerCache
from .kv_cache import KVCache

Slots = Mapping[int, tuple[Tensor, Tensor]]  # each layer's [slots, heads, width] keys and values


class SlotCache(KVCache):
    """A slot holds one token, so it is a block. The owner has assigned them, those of the new tokens too."""

    def __init__(self, layers: Slots) -> None:
        super().__init__({number: LayerCache(k[:, :, None], v[:, :, None]) for number, (k, v) in layers.items()}, 0, 1)
        self._address, self._spec = _address_of(layers), super().spec()
        self._table = next(iter(layers.values()))[0].new_zeros(0, 0, dtype=torch.int64)

    def is_over(self, layers: Slots) -> bool:
        """The owner may have freed its memory for a while."""
        return _address_of(layers) == self._address

    def select(self, lengths: Sequence[int], counts: Sequence[int], slots: Tensor, firsts: Tensor) -> None:
        """The tokens of sequence i, old and new, are in slots[firsts[i, 0]:]."""
        self.lengths, self.blocks = list(lengths), [[] for _ in lengths]
        rows, columns = len(lengths), max(map(sum, zip(lengths, counts)))
        if rows > len(self._table) or columns > self._table.shape[1]:
            self._table = self._table.new_zeros(max(rows, len(self._table)), max(2 * columns, self._table.shape[1]))
            self.layout_version += 1
        places = firsts + torch.arange(columns, device=firsts.device)
        self._table[:rows, :columns] = slots[places.clamp_(max=len(slots) - 1)]

    def spec(self) -> Hashable:
        return self._spec

    def reserve(self, counts: Sequence[int]) -> None:
        pass

    def block_table(self, device: torch.device) -> Tensor:
        return self._table


def _address_of(layers: Slots) -> int:
    return next(iter(layers.values()))[0].data_ptr()
