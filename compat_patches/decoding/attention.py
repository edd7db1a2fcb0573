"""Takes over the attention of a model's own code during a capture.

The model is shown a cache that returns only the new tokens' keys and values, so its shapes are the same at every step.
When it then calls attention, our kernel runs over the whole of that layer's KV cache instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graphs.guard import Uncapturable
from ..kernels.triton.attention import Prologue, Scores
from ..torch_internals import without_function_modes

# Of q, k and v as [sequences * tokens, heads, width], and a layer's number.
Attend = Callable[[Tensor, Tensor, Tensor, int, Scores, Prologue], Tensor]


class _Update(NamedTuple):
    layer: int
    key: Tensor
    value: Tensor


class Interception:
    """`update` stands for the cache's method, `sdpa` for torch's attention, and `attend` for the library's own."""

    def __init__(self, attend: Attend, is_warm_up: bool = True) -> None:
        """Values can be looked at only in a warm-up."""
        self._attend, self._is_warm_up = attend, is_warm_up
        self.updates: list[_Update] = []

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        self.updates.append(_Update(layer, key, value))
        return key, value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float, scores: Scores) -> Tensor:
        """From [sequences, heads, tokens, width] to [sequences, tokens, heads, width]."""
        # A layer may attend to an earlier layer's cache. It then appends those tokens once more, to the same place.
        same = [each for each in self.updates if each.key is key and each.value is value]
        update = next(iter(same or self.updates[-1:]), None)
        if dropout or update is None or query.dim() != 4 or query.shape[::2] != update.key.shape[::2]:
            raise Uncapturable("its attention is not that of the new tokens over the KV cache")
        if self._is_warm_up:
            with without_function_modes():
                if not (repeats(key, update.key) and repeats(value, update.value)):
                    raise Uncapturable("it changes keys or values after they leave the KV cache")
                if mask is not None and (~mask if mask.dtype is torch.bool else mask).tril().any():
                    raise Uncapturable("it adds a bias to its attention scores")
        q, k, v = (heads.transpose(1, 2).flatten(0, 1) for heads in (query, update.key, update.value))
        return self._attend(q, k, v, update.layer, scores, Prologue()).view(len(query), -1, q.shape[1], v.shape[2])

    def sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        scores = Scores(query.shape[-1] ** -0.5 if scale is None else scale)
        return self.attend(query, key, value, attn_mask, dropout_p, scores).transpose(1, 2)


def repeats(given: Tensor, stored: Tensor) -> bool:
    """Whether `given` is `stored` with each head repeated for its group of queries."""
    if given is stored:
        return True
    times = given.shape[1] // stored.shape[1]
    return times > 0 and torch.equal(given, stored.repeat_interleave(times, 1))
