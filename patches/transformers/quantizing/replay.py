"""Gets each block's arguments from the model's own forward pass, without running the earlier blocks again.

Families hand different blocks different masks, rotations and embeddings, so the first block's arguments will not do
for all. Instead the model runs once more for each block. The finished blocks only return the last one's saved output.
"""

from __future__ import annotations

from collections.abc import MutableMapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._shared.scoped import substituted
from .calibration_data import Batch


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, block: nn.Module) -> Any:
        """On copies, since some blocks add to their input in place."""
        kwargs = {name: _copied(value) for name, value in self.kwargs.items()}
        return block(*map(_copied, self.args), **kwargs)


class _Reached(Exception):
    """Ends the forward pass at the block that is wanted."""


class Replay:
    """Follows one batch through the blocks: call `arguments` and then `advance`, for each block in turn."""

    def __init__(self, model: Any, blocks: nn.ModuleList, batch: Batch) -> None:
        self._model, self._blocks, self._batch = model, blocks, batch
        self._finished = 0
        self._output: Any = None
        self._home: tuple[torch.device, torch.dtype | None] = (torch.device("cpu"), None)  # of the hidden states
        self._shared: dict[str, Any] = {}  # what blocks leave in a dictionary for later ones, such as keys and values

    def arguments(self, device: torch.device, dtype: torch.dtype | None = None) -> Call:
        calls = []

        def record(*args: Any, **kwargs: Any) -> None:
            calls.append(Call(args, kwargs))
            raise _Reached

        embedding = self._model.get_input_embeddings().weight
        batch = self._batch if embedding.is_meta else _moved(self._batch, embedding.device)
        with ExitStack() as scope, suppress(_Reached):
            for block in self._blocks[: self._finished]:
                scope.enter_context(substituted(block, forward=lambda *args, **kwargs: self._output))
            scope.enter_context(substituted(self._blocks[self._finished], forward=record))
            self._model(**batch, use_cache=False)
        if not calls:
            raise ValueError(f"Cannot quantize the model: a pass over text never reaches block {self._finished}.")
        args, kwargs = calls[0]
        hidden = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        self._home = hidden.device, dtype and hidden.dtype
        return Call(*_moved((args, {**kwargs, **self._shared}), device, dtype))

    def advance(self, call: Call) -> None:
        self._output = _moved(call.run(self._blocks[self._finished]), *self._home)
        self._shared = {name: value for name, value in call.kwargs.items() if isinstance(value, MutableMapping)}
        self._finished += 1


def _moved(value: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, dtype if value.is_floating_point() else None)
    kind: Any = type(value)
    if isinstance(value, MutableMapping):
        return kind({key: _moved(part, device, dtype) for key, part in value.items()})
    if isinstance(value, (tuple, list)):
        return getattr(kind, "_make", kind)(_moved(part, device, dtype) for part in value)
    return value


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
