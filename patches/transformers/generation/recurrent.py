"""Where transformers keeps a hybrid model's recurrent states, and those of a gated delta layer in particular."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from compat_patches.graphs.guard import Uncapturable
from compat_patches.kernels.triton.delta_rule.step import States

DELTA_LAYER = "linear_attention"  # among a config's `layer_types`
_CACHE_NAMES = ("cache", "cache_params")
_OF_ATTENTION = ("keys", "values", "_sliding_window_tensor")
_SIZES = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim", "conv_kernel_dim")  # after "linear_"


def cache_of_zero_states(config: Any, like: Tensor) -> Any:
    """For a prompt with no past. Zeros are as good as none, and can be updated in place. `like` is a layer's keys."""
    cache: Any = cache_utils.DynamicCache(config=config)
    keys, key_width, values, value_width, taps = (getattr(config, f"linear_{name}") for name in _SIZES)
    window = like.new_empty(len(like), 2 * keys * key_width + values * value_width, taps)
    memory = like.new_empty(len(like), values, key_width, value_width, dtype=torch.float32)
    for layer, kind in zip(cache.layers, config.layer_types):
        if kind == DELTA_LAYER:
            if vars(layer).get("has_previous_state") != {0: False}:
                raise Uncapturable("its cache keeps recurrent states in an unknown way")
            layer.lazy_initialization(conv_states=window, recurrent_states=memory)
            layer.has_previous_state[0] = True
    return cache


def has_delta_layers(config: Any) -> bool:
    is_listed = DELTA_LAYER in (getattr(config, "layer_types", None) or ())
    return is_listed and all(hasattr(config, f"linear_{name}") for name in _SIZES)


def has_recurrent_past(layer: Any) -> bool:
    """For a layer of transformers' cache."""
    flags = vars(layer).get("has_previous_state")
    return any(flags.values()) if isinstance(flags, dict) else bool(flags)


def classes_of(cache: Any) -> list[type]:
    """Of transformers' cache and of its layers, each once."""
    return list(dict.fromkeys(map(type, (cache, *vars(cache).get("layers", ())))))


def states_of(cache: Any) -> list[Tensor]:
    """The recurrent and convolution states of a hybrid model."""
    return [place[name] for place, name in state_places(cache)]


def state_places(cache: Any) -> list[tuple[dict[Any, Any], Any]]:
    owners = [vars(layer) for layer in vars(cache).get("layers", ())]
    places = (place for own in owners for place in (own, *(each for each in own.values() if isinstance(each, dict))))
    return [
        (place, name)
        for place in places
        for name, value in place.items()
        if isinstance(value, Tensor) and name not in _OF_ATTENTION
    ]


def with_states(cache: Any, states: Sequence[Tensor]) -> Any:
    """A shallow copy of transformers' cache, with these tensors in place of its recurrent states."""
    duplicate = copy.copy(cache)
    if "layers" not in vars(duplicate):
        duplicate.key_cache, duplicate.value_cache = list(cache.key_cache), list(cache.value_cache)
        return duplicate
    duplicate.layers = list(map(copy.copy, cache.layers))
    for layer in duplicate.layers:
        vars(layer).update({name: dict(value) for name, value in vars(layer).items() if isinstance(value, dict)})
    for (place, name), state in zip(state_places(duplicate), states):
        place[name] = state
    return duplicate


def states_in(arguments: Mapping[str, Any], layer: int) -> States | None:
    """None unless the cache among a layer's arguments has seen a prompt, and keeps just those states."""
    cache: Any = next((arguments[name] for name in _CACHE_NAMES if name in arguments), None)
    own = vars(cache.layers[layer]) if hasattr(cache, "layers") else {}
    if own.get("has_previous_state") != {0: True} or own["record_past"] or own["recurrent_states"][0] is None:
        return None
    return States(own["conv_states"][0], own["recurrent_states"][0], own.get("cumulative_length_linear"))


def arguments_with(module: Any, window: Tensor, memory: Tensor) -> dict[str, Any]:
    """A new cache with copies of these states, under the name that the layer takes it by."""
    layers: list[Any] = [cache_utils.LinearAttentionLayer() for _ in range(module.layer_idx + 1)]
    layers[-1].update_conv_state(window)
    layers[-1].update_recurrent_state(memory)
    name = next(name for name in _CACHE_NAMES if name in inspect.signature(module.forward).parameters)
    return {name: cache_utils.Cache(layers=layers)}
