"""The caller's cache while a graph writes to it.

transformers' cache makes new tensors for each token, and a graph needs room to append. So each layer moves into a
buffer with some room, and after every step the cache is given views of what is filled. It is thus right at all times:
an eager step, an error or Ctrl-C can come at any point.
"""

from __future__ import annotations

import copy
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from compat_patches.kernels.triton.attention import NO_WINDOW, KvBuffer, KvTable
from compat_patches.passes.supervisor import Uncapturable

_LEAST_ROOM = 256  # tokens
_LAYER_CLASSES = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"),
    *("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}
_OF_ATTENTION = ("keys", "values", "_sliding_window_tensor")


class _ListedLayer:
    """Until transformers 4.54 a cache is two lists. This makes one place in them look like a later release's layer."""

    def __init__(self, cache: Any, index: int) -> None:
        vars(self).update(_lists={"keys": cache.key_cache, "values": cache.value_cache}, _index=index)

    def __getattr__(self, name: str) -> Any:
        if name not in self._lists:
            raise AttributeError(name)
        return self._lists[name][self._index]

    def __setattr__(self, name: str, tensor: Tensor) -> None:
        self._lists[name][self._index] = tensor


class LentCache:
    def __init__(self, cache: Any, config: Any) -> None:
        self.cache, self._config = cache, config.get_text_config()
        self.layers = _layers_of(cache)
        self.attending = {n: layer for n, layer in enumerate(self.layers) if _length(getattr(layer, "keys", None))}
        if not self.attending:
            raise Uncapturable("its cache holds no keys and values")
        lengths = {getattr(layer, "cumulative_length", layer.keys.shape[2]) for layer in self.attending.values()}
        if len(lengths) > 1:
            raise Uncapturable("the layers of its cache differ in length")
        self.position: int = lengths.pop()  # of the next token
        self._buffers: dict[int, KvBuffer] = {}
        self._masks: list[Tensor] = []
        self._tables: object = None
        self._end, self._views = 0, self._held()

    def still_lends(self, cache: Any) -> bool:
        """False once anyone else has changed the cache, as an eager step does."""
        return cache is self.cache and bool(self._views) and all(map(operator.is_, self._held(), self._views))

    def has_room(self, tables: dict[torch.device, KvTable]) -> bool:
        """Whether the tables point at room for one more token."""
        return self._tables is tables and self.position < self._end

    def make_room(self, tables: dict[torch.device, KvTable], mask: Tensor | None, tokens_left: int) -> None:
        chunk = getattr(self._config, "attention_chunk_size", None)
        if chunk and self.position >= chunk:
            raise Uncapturable("its text is longer than one chunk of its chunked attention")
        if self.has_room(tables):
            return
        room = min(max(_LEAST_ROOM, self.position // 8), max(tokens_left, 0) + 1)
        self._tables, self._end, self._views = None, min(self.position + room, chunk or sys.maxsize), []
        for number, layer in self.attending.items():  # one at a time, so that the cache never exists twice
            kept = layer.keys.shape[2]
            keys, values = (_with_room(tensor, room) for tensor in (layer.keys, layer.values))
            self._buffers[number] = KvBuffer(keys, values, self.position - kept, self._window(number, layer))
            layer.keys, layer.values = keys[:, :, :kept], values[:, :, :kept]
        self._masks = []
        for device, table in tables.items():
            unpadded = torch.ones(len(keys), self._end, dtype=torch.bool, device=device)
            if mask is not None:
                unpadded[:, : mask.shape[1]] = mask
            self._masks.append(unpadded)
            table.point_at(
                {n: each for n, each in self._buffers.items() if each.keys.device == device}, unpadded, self.position
            )
        self._tables, self._views = tables, self._held()

    def advance(self) -> None:
        """Shows the cache the token that a step has appended."""
        self.position += 1
        for number, layer in self.attending.items():
            keys, values, first_kept, _ = self._buffers[number]
            first, length = 0, self.position - first_kept
            if getattr(layer, "is_sliding", False):
                first, layer.cumulative_length = max(0, length - layer.sliding_window + 1), self.position
            layer.keys, layer.values = keys.narrow(2, first, length - first), values.narrow(2, first, length - first)
        if "_seen_tokens" in vars(self.cache):
            self.cache._seen_tokens += 1
        self._views = self._held()

    def hand_back(self) -> None:
        """Leaves the cache with contiguous tensors and no spare room, as eager steps do."""
        if self._buffers and self.still_lends(self.cache):
            self._buffers, self._views = {}, []
            for layer in self.attending.values():
                layer.keys, layer.values = (_with_room(tensor, 0) for tensor in (layer.keys, layer.values))

    def states(self) -> list[Tensor]:
        """The recurrent and convolution states of a hybrid model."""
        return states_of(self.cache)

    def duplicate(self, of_keys: Callable[[Tensor], Tensor | None]) -> Any:
        """A cache that can take a step without changing this one. It has its own states, and `of_keys(keys)`."""
        duplicate = copy.copy(self.cache)
        if "layers" not in vars(duplicate):
            duplicate.key_cache, duplicate.value_cache = (
                list(map(of_keys, each)) for each in (duplicate.key_cache, duplicate.value_cache)
            )
            return duplicate
        duplicate.layers = list(map(copy.copy, self.layers))
        for number, layer in enumerate(duplicate.layers):
            vars(layer).update({name: dict(value) for name, value in vars(layer).items() if isinstance(value, dict)})
            for place, name in _state_places(layer):
                place[name] = place[name].clone()
            if number in self.attending:
                layer.keys, layer.values = of_keys(layer.keys), of_keys(layer.values)
        return duplicate

    def _held(self) -> list[Tensor]:
        return [tensor for layer in self.attending.values() for tensor in (layer.keys, layer.values)]

    def _window(self, number: int, layer: Any) -> int:
        """As transformers' masks have it, also where the cache keeps every token."""
        config = self._config
        if getattr(layer, "is_sliding", False):
            return int(layer.sliding_window)
        if kinds := getattr(config, "layer_types", None):
            return int(config.sliding_window) if kinds[number] == "sliding_attention" else NO_WINDOW
        window = getattr(config, "sliding_window", None)
        return int(window) if window and _has_a_window(type(config)) else NO_WINDOW


def _has_a_window(config_class: type) -> bool:
    """A config.json may carry the key for a family that does not read it."""
    return "sliding_window" in inspect.signature(config_class).parameters


def states_of(cache: Any) -> list[Tensor]:
    return [place[name] for layer in vars(cache).get("layers", ()) for place, name in _state_places(layer)]


def _state_places(layer: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    for place in (vars(layer), *(value for value in vars(layer).values() if isinstance(value, dict))):
        yield from (
            (place, name) for name, value in place.items() if isinstance(value, Tensor) and name not in _OF_ATTENTION
        )


def _layers_of(cache: Any) -> list[Any]:
    kind = type(cache)
    if kind.__name__ != "DynamicCache" or not kind.__module__.startswith("transformers."):
        raise Uncapturable(f"its cache is a {kind.__name__}")
    if getattr(cache, "offloading", False):
        raise Uncapturable("its cache is offloaded")
    if "layers" not in vars(cache):
        return [_ListedLayer(cache, index) for index in range(len(cache.key_cache))]
    for layer in cache.layers:
        if type(layer).__name__ not in _LAYER_CLASSES or getattr(layer, "record_past", False):
            raise Uncapturable(f"its cache has a {type(layer).__name__} that a graph cannot update")
    return list(cache.layers)


def _length(keys: object) -> int:
    return keys.shape[2] if isinstance(keys, Tensor) and keys.dim() == 4 else 0


def _with_room(tensor: Tensor, room: int) -> Tensor:
    sequences, heads, length, width = tensor.shape
    buffer = tensor.new_empty(sequences, heads, length + room, width)
    buffer[:, :, :length] = tensor
    return buffer
