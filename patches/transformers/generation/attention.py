"""Takes over the attention of a model's own code during a capture.

The model is shown a cache that returns only the new token's key and value, so its shapes are the same at every step.
When it then calls attention, our kernel runs over the whole of that layer's cache instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import modeling_utils

from compat_patches.kernels.triton.attention import Scores
from compat_patches.passes.supervisor import Uncapturable

IMPLEMENTATION = "compat_patches_decode"  # our name in transformers' attention interface
KNOWN_IMPLEMENTATIONS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")
# What attention functions are passed, and that changes nothing for one token. The window comes with the cache.
_WITHOUT_EFFECT = {
    *("sliding_window", "is_causal", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"),
    *("position_embeddings", "token_type_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw", "image_sizes"),
    *("second_per_grid_ts", "rope_deltas", "is_first_iteration"),
}

Attend = Callable[
    [Tensor, Tensor, Tensor, int, Scores], Tensor
]  # of q, k and v as [sequences, heads, width], and a layer


class _Update(NamedTuple):
    layer: int
    key: Tensor
    value: Tensor


class Interception:
    """`update` is the cache's method, and `attention` and `sdpa` are the two ways in which models call attention."""

    def __init__(self, attend: Attend, implementation: str) -> None:
        self._attend, self._implementation = attend, implementation
        self._updates: list[_Update] = []
        self.is_rehearsal = True  # when values may be looked at

    def begin_step(self, is_rehearsal: bool) -> None:
        self._updates, self.is_rehearsal = [], is_rehearsal

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self._updates.append(_Update(layer_idx, key_states, value_states))
        return key_states, value_states

    def attention(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        for name, setting in others.items():
            if name not in _WITHOUT_EFFECT and setting is not None and setting is not False:
                raise Uncapturable(f"its attention takes {name}")
        if self._implementation == "sdpa":  # which ignores both, and we must agree with it
            softcap = s_aux = None
        # A layer may attend to an earlier layer's cache. It then appends that token once more, to the same place.
        update = next((each for each in self._updates if each.key is key and each.value is value), None)
        scores = Scores(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap or 0.0, s_aux)
        return self._run(query, key, value, attention_mask, dropout, scores, update)[:, None], None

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
        """For the models that call torch's function themselves, as all do before transformers 4.48."""
        scores = Scores(query.shape[-1] ** -0.5 if scale is None else scale)
        return self._run(query, key, value, attn_mask, dropout_p, scores, None)[:, :, None]

    def _run(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        dropout: float,
        scores: Scores,
        update: _Update | None,
    ) -> Tensor:
        if dropout or not self._updates or query.dim() != 4 or query.shape[2] != 1:
            raise Uncapturable("its attention is not that of one new token over the cache")
        update = update or self._updates[-1]
        if self.is_rehearsal:
            with torch._C.DisableTorchFunction():
                if not (_repeats(key, update.key) and _repeats(value, update.value)):
                    raise Uncapturable("it changes keys or values after they leave the cache")
                if mask is not None and not (mask.all() if mask.dtype is torch.bool else not mask.any()):
                    raise Uncapturable("it adds a bias to its attention scores")
        return self._attend(query[:, :, 0], update.key[:, :, 0], update.value[:, :, 0], update.layer, scores)

    @contextmanager
    def registered(self) -> Iterator[None]:
        """Only a shadow's config has our name, and captures take turns. So nobody else meets this entry."""
        functions = getattr(modeling_utils, "ALL_ATTENTION_FUNCTIONS", {})
        functions[IMPLEMENTATION] = self.attention
        try:
            yield
        finally:
            del functions[IMPLEMENTATION]


def _repeats(given: Tensor, stored: Tensor) -> bool:
    """Whether `given` is `stored` with each head repeated for its group of queries."""
    if given is stored:
        return True
    times = given.shape[1] // stored.shape[1]
    return times > 0 and torch.equal(given, stored.repeat_interleave(times, 1))
