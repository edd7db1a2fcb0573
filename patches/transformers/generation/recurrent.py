"""Where transformers keeps the states of a gated delta layer."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import cache_utils

from compat_patches.kernels.triton.delta_rule.step import States

_CACHE_NAMES = ("cache", "cache_params")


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
