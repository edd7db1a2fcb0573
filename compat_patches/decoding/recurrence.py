"""A step's own copies of a hybrid model's recurrent states, so that the cache stays as it was until the step counts."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..graphs.guard import Uncapturable
from ..torch_internals import copy_each
from .batch import Batch
from .kv_cache import KVCache

ONE_TOKEN_AT_A_TIME = "its recurrent state takes one token at a time"


class Padding:
    """Which of a step's tokens must stay out of the states. Attention learns the same from its table."""

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        self.is_visible = torch.zeros(*shape, dtype=torch.bool, device=device)  # real, and not masked
        self.tokens = torch.zeros((), dtype=torch.int64, device=device)  # the real ones of each row
        self.heeded_by: set[int] = set()  # the ids of states, as the layers report them

    def load(self, batch: Batch, lengths: Sequence[int]) -> None:
        sequences, width = batch.tokens.shape
        if set(batch.counts or ()) != {width} or len(set(lengths)) > 1:
            raise Uncapturable("its recurrent state takes several tokens only for sequences of one length")
        self.tokens.fill_(width)
        self.is_visible.zero_()
        self.is_visible[:sequences, :width] = True if batch.mask is None else batch.mask[:, lengths[0] :][:, :width]

    def require_heeded(self, states: Sequence[Tensor]) -> None:
        if not self.heeded_by.issuperset(map(id, states)):
            raise Uncapturable(ONE_TOKEN_AT_A_TIME)


class Recurrence:
    def __init__(self, like: Sequence[Tensor], shape: Sequence[int]) -> None:
        """`shape` is that of the step's padded tokens."""
        self.states = [each.new_zeros((shape[0], *each.shape[1:])[: each.dim()]) for each in like]
        self.padding = Padding(shape, like[0].device) if like and shape[1] > 1 else None

    def load(self, batch: Batch, cache: KVCache, has_states: bool = False) -> None:
        if self.padding:
            self.padding.load(batch, cache.lengths)
        if self.states and not has_states:
            _copy(self._real_rows(cache), cache.states())

    def store(self, cache: KVCache) -> None:
        if self.states:
            _copy(cache.states(), self._real_rows(cache))

    def release(self) -> None:
        self.states, self.padding = [], None

    def _real_rows(self, cache: KVCache) -> list[Tensor]:
        rows = len(cache.lengths)
        return [state[:rows] if state.dim() and len(state) > rows else state for state in self.states]


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """torch copies a list in one launch only if its tensors have one dtype and one device."""
    kinds = [(target.dtype, target.device) for target in targets]
    for kind in dict.fromkeys(kinds):
        copy_each(*([each for each, own in zip(both, kinds) if own == kind] for both in (targets, sources)))
