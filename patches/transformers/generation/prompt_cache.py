"""A KV cache for a prompt that has no past. transformers' empty cache cannot say what its tensors will be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from compat_patches.graphs.guard import Uncapturable
from compat_patches.kernels.triton.attention.table import LayerCache

from .cache_adapter import BackedCache, layers_of, window_of
from .frontend import parameters_of
from .recurrent import DELTA_LAYER, cache_of_zero_states, classes_of, has_delta_layers, has_recurrent_past, states_of

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


class PromptCache(BackedCache):
    def __init__(self, layers: Mapping[int, LayerCache], sequences: int, of_states: Any) -> None:
        super().__init__(layers, sequences)
        self._of_states, self._states, self.classes = of_states, states_of(of_states), classes_of(of_states)

    @property
    def cache(self) -> Any:
        return self._of_states

    def states(self) -> list[Tensor]:
        return self._states

    def require_fit(self, cache: Any) -> None:
        """For the cache that is to take the recurrent states."""
        if self._states and list(map(type, vars(cache).get("layers", ()))) != list(map(type, self.cache.layers)):
            raise Uncapturable("its cache does not have the layers that its config lists")

    def hand_over(self, cache: Any) -> None:
        """A plain layer takes the tensors themselves. Others copy them, one at a time, so none exists twice."""
        for number, layer in enumerate(self.cache.layers if self._states else ()):
            if number not in self.layers:
                vars(cache.layers[number]).update(vars(layer))
        for number in list(self.layers):
            (keys, values, *_), own = self.layers.pop(number), vars(cache).get("layers", [])[number : number + 1]
            if own and type(own[0]).__name__ == "DynamicLayer":
                cache.update(keys[:, :, :0], values[:, :, :0], number)
                own[0].keys, own[0].values = keys, values
            else:
                cache.update(keys, values, number)


def cache_for_a_prompt(decoder: Any, shape: torch.Size, is_kept: bool) -> PromptCache:
    """Its sizes are the config's. A capture refuses a layer whose keys are otherwise.

    Unless it `is_kept`, the layers take turns in one buffer.
    """
    config, (sequences, tokens) = decoder.config.get_text_config(), shape
    if getattr(config, "is_heterogeneous", False):  # it raises when it is asked for a size that differs
        raise Uncapturable("its layers differ in their sizes")
    if getattr(config, "kv_lora_rank", None):
        raise Uncapturable("a prompt's graph takes no latent attention")
    kinds, queries = getattr(config, "layer_types", None) or (), getattr(config, "num_attention_heads", None)
    is_hybrid = has_delta_layers(config)
    is_stateful = getattr(decoder, "_is_stateful", False) and not is_hybrid
    if set(kinds) - _PLAIN_LAYERS - ({DELTA_LAYER} if is_hybrid else set()) or is_stateful or type(queries) is not int:
        raise Uncapturable("a prompt's graph takes only plain attention and the gated delta rule")
    blocks = next(child for child in decoder._modules.values() if type(child) is torch.nn.ModuleList)
    if kinds and len(kinds) != len(blocks):
        raise Uncapturable("its config has another number of layers")
    heads = getattr(config, "num_key_value_heads", None) or queries
    width = getattr(config, "head_dim", None) or config.hidden_size // queries
    if not isinstance(heads, int) or not isinstance(width, int):
        raise Uncapturable("its layers differ in their heads")
    if not kinds and not is_kept and tokens > window_of(config, 0):  # a DynamicCache would show that all have it
        raise Uncapturable("its config does not say which layers have a window")
    like, layers, shared = next(decoder.parameters()), {}, {}
    for number, block in enumerate(blocks):
        if is_hybrid and kinds[number] == DELTA_LAYER:
            continue
        device = getattr(vars(block).get("_hf_hook"), "execution_device", None)
        if is_kept or device not in shared:
            shared[device] = [like.new_empty(sequences, heads, tokens, width, device=device) for _ in range(2)]
        keys, values = shared[device]
        layers[number] = LayerCache(keys, values, window_of(config, number))
    if not layers:
        raise Uncapturable("it has no KV cache")
    of_states = cache_of_zero_states(config, next(iter(layers.values())).keys) if is_hybrid else DynamicCache()
    return PromptCache(layers, sequences, of_states)


def new_cache(decoder: Any) -> Any:
    """The one that the decoder makes if it is given none."""
    if "config" not in parameters_of(DynamicCache):  # then some return tuples, and some a class of their own
        raise Uncapturable("it is given no KV cache to fill")
    return DynamicCache(config=decoder.config)


def is_empty(cache: Any) -> bool:
    return not any(
        (getattr(getattr(layer, "keys", None), "ndim", 0) == 4 and layer.keys.numel()) or has_recurrent_past(layer)
        for layer in layers_of(cache)
    )
