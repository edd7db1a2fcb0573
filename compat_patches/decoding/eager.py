"""One step of the model's own code over a `KVCache`: the reference for a new graph, and what runs without one."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..graphs.guard import Uncapturable
from .batch import Batch
from .frontend import Frontend, Past
from .kv_cache import KVCache


def eager_logits(model: nn.Module, frontend: Frontend, batch: Batch, cache: KVCache, appends: bool) -> Tensor:
    """Only one layer's keys and values exist twice at a time. With `appends`, the new ones go into reserved room."""
    counts = batch.counts
    assert counts is not None
    updated: set[int] = set()

    def update(keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if layer in updated:
            raise Uncapturable(f"layer {layer} appends to its KV cache twice in a step")
        updated.add(layer)
        if appends:
            cache.write(layer, keys, values, counts)
        past_keys, past_values = cache.read(layer)
        return torch.cat([past_keys, keys], 2), torch.cat([past_values, values], 2)

    def hidden(layer: int) -> int:
        return cache.layers[layer].first_kept if layer in cache.layers else 0

    past = Past(update, max(cache.lengths), hidden, [state.clone() for state in cache.states()])
    with torch.no_grad():
        return frontend.forward(model, batch._replace(mask=_padded_on_the_left(batch, cache)), cache, past)


def _padded_on_the_left(batch: Batch, cache: KVCache) -> Tensor | None:
    """The mask, with each sequence's new tokens in the same columns, as `KVCache.read` aligns them."""
    longest, width, mask = max(cache.lengths), batch.tokens.shape[1], batch.mask
    if min(cache.lengths) == longest and (mask is None or mask.shape[1] == longest + width):
        return mask
    lengths = torch.tensor(cache.lengths, device=batch.tokens.device)[:, None]
    positions = torch.arange(longest + width, device=lengths.device) - (longest - lengths)
    if mask is None:
        return (positions >= 0).long()
    return ((positions >= 0) & mask.bool().gather(1, positions.clamp(0, mask.shape[1] - 1))).long()
