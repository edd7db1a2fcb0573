"""transformers' cache as a contiguous `KVCache`, for as long as a graph writes to it.

transformers' cache makes new tensors for each token, and a graph needs room to append. So each layer moves into a
buffer with some room, and after every step the cache is given views of what is filled. It is thus right at all times:
an eager step, an error or Ctrl-C can come at any point.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from compat_patches.decoding.kv_cache import KVCache
from compat_patches.graphs.guard import Uncapturable
from compat_patches.kernels.triton.attention.table import NO_WINDOW, LayerCache
from compat_patches.passes.memory import free_bytes

from .recurrent import classes_of, states_of

_MIN_ROOM = 256  # tokens
_KEYS_AND_VALUES = operator.attrgetter("keys", "values")
_LAYER_CLASSES = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"),
    *("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}
_WITH_A_PLAIN_CACHE = "Leave out `cache_implementation`, or pass a `DynamicCache`."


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


class BackedCache(KVCache):
    """One of transformers' caches goes with it, and holds the recurrent states if the model has any."""

    classes: list[type]  # of that cache and of its layers

    @property
    def cache(self) -> Any:
        raise NotImplementedError

    def states(self) -> list[Tensor]:
        return states_of(self.cache)


class AttachedCache(BackedCache):
    """Its sequences have one length, which is all that transformers' cache can show. It does not keep that alive."""

    def __init__(self, cache: Any, argument: str, config: Any) -> None:
        """`argument` is the name under which the model takes it."""
        own_layers, config = layers_of(cache), config.get_text_config()
        self._cache, self.argument, self.steps_left = weakref.ref(cache), argument, 1
        self.classes = classes_of(cache)
        self._attending = {n: each for n, each in enumerate(own_layers) if _length(getattr(each, "keys", None))}
        lengths = {getattr(layer, "cumulative_length", layer.keys.shape[2]) for layer in self._attending.values()}
        if len(lengths) != 1:
            raise Uncapturable("the layers of its KV cache differ in length" if lengths else "it has no KV cache")
        length = lengths.pop()
        layers = {
            number: LayerCache(layer.keys, layer.values, window_of(config, number, layer), length - layer.keys.shape[2])
            for number, layer in self._attending.items()
        }
        sequences = len(next(iter(layers.values())).keys)
        if any(tensor.dim() and len(tensor) != sequences for tensor in (*self._held(), *self.states())):
            raise Uncapturable(f"its cache has a tensor without a row for each of the {sequences} sequences")
        super().__init__(layers, sequences)
        self.lengths, self.blocks = [length] * sequences, [[number] for number in range(sequences)]
        self._capacity: int = length
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}  # as [sequences, heads, tokens and room, width]
        self._views: list[weakref.ref[Tensor]] = []
        self._spec = super().spec()
        self._note_views()

    @property
    def cache(self) -> Any:
        return self._cache()

    def is_attached(self, cache: Any) -> bool:
        """False once anyone else has changed the cache, as an eager step does."""
        views = list(map(weakref.ref.__call__, self._views))  # the loops are left to C, since every step asks
        is_whole = cache is self.cache and bool(views) and type(None) not in map(type, views)
        return is_whole and all(map(operator.is_, views, self._held()))

    def first_view(self) -> Tensor:
        """It dies as soon as anyone else changes the cache."""
        return next(iter(self._attending.values())).keys  # type: ignore[no-any-return]

    def follow_crop(self) -> bool:
        """Whether the cache has only been shortened. The caller vouches that nobody has kept what was cut off."""
        if not self._buffers or not all(
            _length(layer.keys) and layer.keys.untyped_storage().data_ptr() == self._buffers[number][0].data_ptr()
            for number, layer in self._attending.items()
        ):
            return False
        first = next(iter(self._attending.values()))
        self.lengths = [getattr(first, "cumulative_length", first.keys.shape[2])] * len(self.lengths)
        self._note_views()
        return True

    def has_room(self) -> bool:
        return self.lengths[0] < self._capacity

    def spec(self) -> Hashable:
        return self._spec

    def reserve(self, counts: Sequence[int]) -> None:
        length = self.lengths[0]
        if length + counts[0] <= self._capacity:
            return
        room = max(counts[0], min(max(_MIN_ROOM, length // 8), self.steps_left, self._affordable_room()))
        self._views = []
        for number, layer in self._attending.items():  # one at a time, so that the cache never exists twice
            kept = layer.keys.shape[2]
            stored, buffers = zip(*(self._with_room(tensor, room) for tensor in (layer.keys, layer.values)))
            self.layers[number] = self.layers[number]._replace(
                keys=stored[0], values=stored[1], first_kept=length - kept
            )
            self._buffers[number] = buffers
            layer.keys, layer.values = (buffer[:, :, :kept] for buffer in buffers)
        self._capacity, self.layout_version = length + room, self.layout_version + 1
        self._note_views()

    def advance(self, counts: Sequence[int]) -> None:
        """Shows transformers' cache the tokens that a step has appended."""
        super().advance(counts)
        for number, layer in self._attending.items():
            (keys, values), first, length = self._buffers[number], 0, self.lengths[0] - self.layers[number].first_kept
            if getattr(layer, "is_sliding", False):
                kept = (
                    layer.keys.shape[2] + counts[0]
                    if getattr(layer, "record_past", False)
                    else layer.sliding_window - 1
                )
                first, layer.cumulative_length = max(0, length - kept), self.lengths[0]
            layer.keys, layer.values = keys.narrow(2, first, length - first), values.narrow(2, first, length - first)
        if "_seen_tokens" in vars(self.cache):
            self.cache._seen_tokens += counts[0]
        self._note_views()

    def release(self) -> None:
        """Call before transformers' code is to read the cache."""

    def detach(self) -> None:
        """Leaves transformers' cache with contiguous tensors and no spare room, as eager steps do."""
        has_buffers = self.layout_version and self.is_attached(self.cache)
        self.layers, self._buffers, self._views = {}, {}, []
        with suppress(torch.cuda.OutOfMemoryError):  # the cache is right without this, only larger
            for layer in self._attending.values() if has_buffers else ():
                layer.keys, layer.values = (_with_room(tensor, 0) for tensor in (layer.keys, layer.values))

    def _with_room(self, tensor: Tensor, room: int) -> tuple[Tensor, Tensor]:
        """A buffer that starts with the tensor: as the kernel takes it, and with the tensor's axes."""
        buffer = _with_room(tensor, room)
        return buffer, buffer

    def _note_views(self) -> None:
        self._views = list(map(weakref.ref, self._held()))

    def _held(self) -> list[Tensor]:
        return list(chain.from_iterable(map(_KEYS_AND_VALUES, self._attending.values())))

    def _affordable_room(self) -> int:
        """Room that the text may never use must not take the memory that the rest of the call needs."""
        per_token: Counter[torch.device] = Counter()
        for tensor in self._held():
            per_token[tensor.device] += tensor.nbytes // tensor.shape[2]
        return min((free_bytes(device) or sys.maxsize) // 4 // nbytes for device, nbytes in per_token.items())


def window_of(config: Any, number: int, layer: Any = None) -> int:
    """As transformers' masks have it, also where the cache keeps every token."""
    if getattr(layer, "is_sliding", False):
        return int(layer.sliding_window)
    if kinds := getattr(config, "layer_types", None):
        if number >= len(kinds):
            raise Uncapturable("its KV cache has more layers than its config")
        return int(config.sliding_window) if kinds[number] == "sliding_attention" else NO_WINDOW
    window = getattr(config, "sliding_window", None)
    return int(window) if window and _has_a_window(config.__class__) else NO_WINDOW


@functools.cache
def _has_a_window(config_class: type) -> bool:
    """A config.json may carry the key for a family that does not read it."""
    return "sliding_window" in inspect.signature(config_class).parameters


def layers_of(cache: Any) -> list[Any]:
    kind = type(cache)
    if kind.__name__ != "DynamicCache" or not kind.__module__.startswith("transformers."):
        raise Uncapturable(f"its cache is a {kind.__name__}", _WITH_A_PLAIN_CACHE)
    if getattr(cache, "offloading", False):
        raise Uncapturable("its cache is offloaded", _WITH_A_PLAIN_CACHE)
    if any("update" in vars(each) for each in (cache, *vars(cache).get("layers", ()))):
        raise Uncapturable("its cache has an `update` of its own")
    if "layers" not in vars(cache):
        return [_ListedLayer(cache, index) for index in range(len(cache.key_cache))]
    for layer in cache.layers:
        records_states = getattr(layer, "record_past", False) and type(layer).__name__.startswith("Linear")
        if type(layer).__name__ not in _LAYER_CLASSES or records_states:
            raise Uncapturable(f"its cache has a {type(layer).__name__} that a graph cannot update")
    return list(cache.layers)


def _length(keys: object) -> int:
    return keys.shape[2] if isinstance(keys, Tensor) and keys.dim() == 4 else 0


def _with_room(tensor: Tensor, room: int) -> Tensor:
    sequences, heads, length, width = tensor.shape
    buffer = tensor.new_empty(sequences, heads, length + room, width)
    buffer[:, :, :length] = tensor
    return buffer
