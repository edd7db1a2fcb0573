"""What the runner asks of a model's library."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from ..graphs.code import Packages
from ..kernels.triton.delta_rule.step import States
from .attention import Interception
from .batch import Batch
from .kv_cache import KVCache


class Past(NamedTuple):
    """The KV cache as the model's own code is to see it for one step."""

    update: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]  # a layer's new keys and values -> all that it sees
    length: int | Tensor  # of the longest sequence. In a capture, a scalar on the GPU
    hidden: Callable[[int], int] | None  # how many of a layer's oldest tokens `update` leaves out. None in a capture
    states: Sequence[Tensor]  # in place of `KVCache.states()`


class Frontend(Protocol):
    """Each model has its own, which must not keep the model alive."""

    packages: Packages

    def check(self, model: nn.Module) -> None:
        """Raises Uncapturable for what rules a graph out. It is asked in each call that finds no graph."""

    def is_causal(self, model: nn.Module) -> bool:
        """Whether a token sees none that follows it. That matters only for a step of several tokens."""

    def max_length(self, model: nn.Module) -> int:
        """Up to here, a token attends to all before it that its window leaves."""

    def configs(self, modules: Iterable[nn.Module]) -> list[object]:
        """The objects that hold the modules' settings."""

    def cache_classes(self, cache: KVCache) -> list[type]:
        """The library's classes whose code would update this cache in an eager step."""

    def is_rotary(self, module: nn.Module) -> bool: ...

    def prepare_shadow(self, module: nn.Module, shadow: nn.Module) -> None:
        """Makes a module's copy call its attention through `attending`."""

    def attending(self, interception: Interception) -> AbstractContextManager[object]:
        """Inside, the shadows' attention is `interception.attend`."""

    def cache_arguments(self, past: Past) -> dict[str, Any]:
        """A cache for one attention layer, under each name that the layer may take it by."""

    def recurrent_states(self, arguments: Mapping[str, Any], layer: int) -> States | None:
        """A gated delta layer's, in the cache among its arguments. None if a step must do more than update them."""

    def recurrent_arguments(self, module: nn.Module, window: Tensor, memory: Tensor) -> dict[str, Any]:
        """Such arguments, with a new cache that has copies of these states."""

    def forward(self, model: nn.Module, batch: Batch, cache: KVCache, past: Past) -> Tensor:
        """The [sequences, width, vocabulary] logits of a model or its shadow. It must leave `cache` as it is.

        A decoder without a head gives its last hidden states, which the runner calls logits too.
        """
