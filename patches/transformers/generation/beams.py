"""Beam search, whose KV cache is reordered after every step."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .cache_adapter import AttachedCache
from .call import GenerateCall
from .recurrent import state_places


class BeamCache(AttachedCache):
    """Each token has a block of its own and stays in it, so a reordering changes only the block table.

    Row r wrote its token t to block t * sequences + r. transformers' cache shows the tokens in those rows, which gives
    it the right length, and gets the right order at `release`.
    """

    def __init__(self, cache: Any, argument: str, config: Any) -> None:
        super().__init__(cache, argument, config)
        self._table: Tensor | None = None
        self.page = 1

    def spec(self) -> Hashable:
        return self.page, super().spec()

    def block_table(self, device: torch.device) -> Tensor:
        assert self._table is not None
        return self._table

    def reserve(self, counts: Sequence[int]) -> None:
        version, old = self.layout_version, self._table
        super().reserve(counts)
        if self.layout_version != version:
            sequences, device = len(self.lengths), self.first_view().device
            self._table = torch.arange(self._capacity * sequences, device=device).view(-1, sequences).T.contiguous()
            if old is not None:
                self._table[:, : old.shape[1]] = old

    def follow(self, beams: Tensor) -> bool:
        """Sequence i becomes what sequence beams[i] was. False if that is left to transformers' cache."""
        if self._table is None:
            return False
        filled = self._table[:, : self.lengths[0]]
        filled.copy_(filled.index_select(0, beams.to(filled.device)))
        for place, name in state_places(self.cache):
            if place[name].dim():
                place[name] = place[name].index_select(0, beams.to(place[name].device))
        return True

    def release(self) -> None:
        for number, layer in self._attending.items() if self._table is not None else ():
            layer.keys, layer.values = (each.contiguous() for each in self.read(number))
            del self.layers[number], self._buffers[number]
        self._table, self._views = None, []

    def detach(self) -> None:
        self.release()

    def _with_room(self, tensor: Tensor, room: int) -> tuple[Tensor, Tensor]:
        sequences, heads, length, width = tensor.shape
        blocks = tensor.new_empty((length + room) * sequences, heads, 1, width)
        buffer = blocks.view(-1, sequences, heads, width).permute(1, 2, 0, 3)
        buffer[:, :, :length] = tensor
        return blocks, buffer


class BeamSearchCall(GenerateCall):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._may_run_ahead = False  # the next tokens are known only after the stopping criteria

    def loop_arguments(self) -> dict[str, Any]:
        return {"self": self}

    def _attach(self, cache: Any, argument: str) -> AttachedCache:
        """A user's callback may read the cache, and a window drops tokens from it. Then it is copied as ever."""
        plain = super()._attach(cache, argument)
        has_window = any(getattr(layer, "is_sliding", False) for layer in vars(cache).get("layers", ()))
        if self._has_callbacks or has_window or len({layer.keys.device for layer in plain.layers.values()}) > 1:
            return plain
        return BeamCache(cache, argument, self._model.config)

    def _reorder_cache(self, cache: Any, beams: Tensor) -> Any:
        """The loop prefers this method of a model to the cache's own."""
        attached = self._cache
        self._session.forget_states()
        if isinstance(attached, BeamCache) and attached.cache is cache and attached.follow(beams):
            return cache
        self._cache = attached = None  # which would keep the old tensors alive
        for name in ("_temporary_reorder_cache", "_reorder_cache"):
            if hasattr(self._model, name):
                return getattr(self._model, name)(cache, beams)
        cache.reorder_cache(beams)
        return cache

    _temporary_reorder_cache = _reorder_cache  # its name until transformers 4.53
