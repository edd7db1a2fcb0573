"""The table from which the attention kernel learns where a KV cache is, and how long each sequence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.memory import is_readable
from .jit import HEADER, PER_SEQUENCE

NO_WINDOW = 1 << 30
_PER_LAYER = 5


class LayerSpec(NamedTuple):
    """All that a compiled launch assumes of a layer's cache."""

    heads: int
    key_width: int
    value_width: int
    key_dtype: torch.dtype
    value_dtype: torch.dtype
    device: torch.device

    def __str__(self) -> str:
        return f"{self.heads} heads of {self.key_width} {self.key_dtype} and {self.value_width} {self.value_dtype}"


class LayerCache(NamedTuple):
    """Both tensors are [blocks, heads, tokens in a block, width]."""

    keys: Tensor
    values: Tensor
    window: int = NO_WINDOW  # how many tokens a query sees, itself included
    first_kept: int = 0  # with one block for each sequence, the position of its first token. A window drops the others

    @property
    def spec(self) -> LayerSpec:
        keys, values = self.keys, self.values
        return LayerSpec(keys.shape[1], keys.shape[3], values.shape[3], keys.dtype, values.dtype, keys.device)


class KVTable:
    """int64 numbers on one GPU. An address is kept as its distance from the table, in units of 16 bytes.

    header             the longest length; the address and row stride of the mask, and those of the block table
    for each sequence  its length, its number of new tokens, and its first block
    for each layer     the addresses of its keys and values, the tokens in a block, `first_kept` and `window`

    `page` is the number of tokens in a block, or 0 where each sequence has a single block.
    """

    def __init__(self, layers: Mapping[int, LayerSpec], sequences: int, page: int, device: torch.device) -> None:
        self.layers, self.sequences, self.page = layers, sequences, page
        self._layers_start: int = HEADER.value + PER_SEQUENCE.value * sequences
        self.numbers = torch.zeros(self.entry_of(max(layers, default=-1) + 1), dtype=torch.int64, device=device)
        self.longest = self.numbers[0]
        self._header: list[int] = []
        self._entries: list[int] = []
        # A copy from the host would wait for the GPU. So the usual next step, with the same counts, adds these instead.
        self._increments = torch.zeros_like(self.numbers)
        self._predicted: object = None

    def entry_of(self, layer: int) -> int:
        return self._layers_start + _PER_LAYER * layer

    def point_at(self, layers: Mapping[int, LayerCache], block_table: Tensor, mask: Tensor | None) -> None:
        """`mask` has a bool for each sequence and position. The caller keeps all these tensors alive."""
        header = [*self._place_of(mask), *self._place_of(block_table)]
        entries = [0] * (len(self.numbers) - self._layers_start)
        for number in self.layers:
            keys, values, window, first_kept = layers[number]
            if layers[number].spec != self.layers[number] or not (is_readable(keys) and is_readable(values)):
                raise ValueError(f"The cache of layer {number} is not {self.layers[number]}, contiguous and aligned")
            own = (self._place_of(keys)[0], self._place_of(values)[0], keys.shape[2], first_kept, window)
            entries[_PER_LAYER * number : _PER_LAYER * (number + 1)] = own
        self._header, self._entries, self._predicted = header, entries, None

    def set_lengths(self, lengths: Sequence[int], counts: Sequence[int], first_blocks: Sequence[int]) -> None:
        """Call after `point_at`. `counts` are the new tokens. Sequences beyond those given take no part."""
        rows = list(zip(lengths, counts, first_blocks))
        if (max(lengths), rows) == self._predicted:
            self.numbers += self._increments
        else:
            idle = [0] * (PER_SEQUENCE.value * (self.sequences - len(rows)))
            numbers = [max(lengths), *self._header, *chain.from_iterable(rows), *idle, *self._entries]
            steps = [max(counts), *[0] * len(self._header), *chain.from_iterable((count, 0, 0) for count in counts)]
            both = torch.tensor([numbers, steps + [0] * (len(numbers) - len(steps))], device="cpu")
            now, self._increments = both.to(self.numbers.device)
            self.numbers.copy_(now)
        self._predicted = max(lengths) + max(counts), [(length + count, count, block) for length, count, block in rows]

    def _place_of(self, tensor: Tensor | None) -> tuple[int, int]:
        return (0, 0) if tensor is None else ((tensor.data_ptr() - self.numbers.data_ptr()) // 16, tensor.stride(0))
