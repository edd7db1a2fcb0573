"""The keys and values of some sequences, in blocks that a table assigns to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ..formats.bit_fields import ceil_div
from ..kernels.triton.attention.table import LayerCache


class KVCache:
    """Appending, truncating and reordering change only the table. A shared block is copied when it is written to.

    With a `page`, a block holds that many tokens. Without, it holds a whole sequence: a contiguous cache.
    """

    def __init__(self, layers: Mapping[int, LayerCache], sequences: int, page: int = 0) -> None:
        self.layers, self.page = dict(layers), page
        self.lengths = [0] * sequences
        self.blocks: list[list[int]] = [[] for _ in range(sequences)]
        self.layout_version = 0  # grows when a tensor or the table changes
        self._shared: set[int] = set()
        if page and any(layer.keys.shape[2] != page or layer.first_kept for layer in self.layers.values()):
            raise ValueError(f"Each layer of a paged KV cache needs blocks of {page} tokens, and must keep them all.")

    def states(self) -> list[Tensor]:
        """What a hybrid model carries besides keys and values. Each is a scalar, or has a row for each sequence."""
        return []

    def spec(self) -> Hashable:
        """Equal for the caches that one graph can serve."""
        layers = tuple((number, layer.spec) for number, layer in self.layers.items())
        return self.page, layers, tuple((state.shape[1:], state.dtype, state.device) for state in self.states())

    def reserve(self, counts: Sequence[int]) -> None:
        """Gives each sequence room of its own for so many more tokens. Raises MemoryError, or does it for all."""
        size = self.page or min(layer.first_kept + layer.keys.shape[2] for layer in self.layers.values())
        missing = [ceil_div(n + count, size) - len(own) for n, count, own in zip(self.lengths, counts, self.blocks)]
        if not self._shared and max(missing) <= 0:
            return
        if not self.page and (longest := max(map(sum, zip(self.lengths, counts)))) > size:
            raise MemoryError(f"A sequence of {longest} tokens does not fit into a KV cache with room for {size}.")
        users = Counter(block for own in self.blocks for block in own)
        free = [block for block in range(len(next(iter(self.layers.values())).keys)) if block not in users][::-1]
        blocks, copies = [list(own) for own in self.blocks], {}
        try:
            for own, length, count, more in zip(blocks, self.lengths, counts, missing):
                if count and length % size and users[last := own[length // size]] > 1:
                    users[last] -= 1
                    own[length // size] = free.pop()
                    copies[own[length // size]] = last
                own += [free.pop() for _ in range(more)]
        except IndexError:
            raise MemoryError(f"The KV cache has too few free blocks for {sum(counts)} more tokens.") from None
        for layer in self.layers.values() if copies else ():
            for tensor in (layer.keys, layer.values):
                tensor[list(copies)] = tensor[list(copies.values())]
        self._assign(blocks)

    def advance(self, counts: Sequence[int]) -> None:
        """Takes in the tokens that a step has written to the reserved room."""
        self.lengths = [length + count for length, count in zip(self.lengths, counts)]

    def truncate(self, lengths: Sequence[int]) -> None:
        if len(lengths) != len(self.lengths) or not all(0 <= new <= old for new, old in zip(lengths, self.lengths)):
            raise ValueError(f"Sequences of {self.lengths} tokens cannot be truncated to {list(lengths)}.")
        self.lengths = list(lengths)
        self._assign(self._filled_blocks())

    def reorder(self, order: Sequence[int]) -> None:
        """Sequence i becomes what sequence order[i] was. Any may be repeated or left out."""
        filled = self._filled_blocks()
        self.lengths, blocks = [self.lengths[old] for old in order], [list(filled[old]) for old in order]
        self._assign(blocks)

    def block_table(self, device: torch.device) -> Tensor:
        """int64 [sequences, blocks]. A row's unused entries are 0."""
        width = max(1, *map(len, self.blocks))
        return torch.tensor([own + [0] * (width - len(own)) for own in self.blocks], device=device)

    def read(self, number: int) -> tuple[Tensor, Tensor]:
        """A layer's [sequences, heads, tokens, width] keys and values. Shorter sequences are padded on the left."""
        layer, longest = self.layers[number], max(self.lengths)
        if not self.page and min(self.lengths) == longest and self.blocks == [[n] for n in range(len(layer.keys))]:
            return layer.keys[:, :, : longest - layer.first_kept], layer.values[:, :, : longest - layer.first_kept]
        lengths = torch.tensor(self.lengths, device=layer.keys.device)[:, None]
        positions = torch.arange(layer.first_kept, longest, device=lengths.device) - (longest - lengths)
        block, slot = self._places(layer, positions.clamp(min=layer.first_kept))
        is_padding = (positions < layer.first_kept)[:, None, :, None]
        keys, values = (each[block, :, slot].transpose(1, 2).masked_fill(is_padding, 0) for each in layer[:2])
        return keys, values

    def write(self, number: int, keys: Tensor, values: Tensor, counts: Sequence[int]) -> None:
        """Does in plain torch what the attention kernel does: puts new tokens into the reserved room."""
        layer = self.layers[number]
        lengths, ends = torch.tensor([self.lengths, list(counts)], device=keys.device)[:, :, None]
        offsets = torch.arange(keys.shape[2], device=keys.device)
        is_real = offsets < ends
        block, slot = self._places(layer, torch.where(is_real, lengths + offsets, layer.first_kept))
        for stored, new in ((layer.keys, keys), (layer.values, values)):
            stored[block[is_real], :, slot[is_real]] = new.transpose(1, 2)[is_real]

    def _places(self, layer: LayerCache, positions: Tensor) -> tuple[Tensor, Tensor]:
        table = self.block_table(positions.device)
        if self.page:
            return table.gather(1, positions // self.page), positions % self.page
        return table.expand_as(positions), positions - layer.first_kept

    def _filled_blocks(self) -> list[list[int]]:
        return [own[: ceil_div(n, self.page) if self.page else min(n, 1)] for own, n in zip(self.blocks, self.lengths)]

    def _assign(self, blocks: list[list[int]]) -> None:
        self.blocks, self.layout_version = blocks, self.layout_version + 1
        users = Counter(block for own in blocks for block in own)
        # Only a partly filled block is written to again.
        lasts = (own[-1] for own, n in zip(blocks, self.lengths) if own and (not self.page or n % self.page))
        self._shared = {block for block in lasts if users[block] > 1}
