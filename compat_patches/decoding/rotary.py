"""Rotary embeddings in a shadow. Equal ones run once a step, and one that asks the host runs between graphs."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..graphs.guard import CaptureGuard, Uncapturable
from ..graphs.model_state import plain_settings


class SharedRotary:
    """Stands for a set of equal modules. In older model code, each layer has its own."""

    def __init__(self, module: Any, guard: CaptureGuard) -> None:
        self.modules, self._guard = [module], guard
        self._signature = inspect.signature(module.forward)
        self._results: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self.runs_eagerly = False  # dynamic scaling and LongRoPE choose their frequencies by the length

        # The oldest form takes a length, and returns that many rows of a table for the caller to index.
        self.is_table = "seq_len" in self._signature.parameters and "position_ids" not in self._signature.parameters
        self.max_length = getattr(module, "max_seq_len_cached", 0) if self.is_table else sys.maxsize

    def is_like(self, other: Any) -> bool:
        own = self.modules[0]
        if type(other) is not type(own) or plain_settings(other) != plain_settings(own):
            return False
        pairs = zip(own.buffers(), other.buffers())
        same_config = getattr(own, "config", None) is getattr(other, "config", None)
        return same_config and all(a.device == b.device and torch.equal(a, b) for a, b in pairs)

    def begin_step(self) -> None:
        self._results = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._signature.bind(*args, **kwargs)
        if "seq_len" in call.arguments:  # the model has counted only the tokens that it was shown
            call.arguments["seq_len"] = self.max_length if self.is_table else None
        x, *others = call.arguments.values()
        key = (x.dtype, x.device, *(id(value) if isinstance(value, Tensor) else repr(value) for value in others))
        if key not in self._results:
            self._results[key] = self._compute(self.modules[0], call), others  # which keeps those ids taken
        return self._results[key][0]

    def for_positions(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin as [sequences, tokens, width], in whichever way this module is called."""
        if not self.is_table:
            return self(x, position_ids)  # type: ignore[no-any-return]
        key = ("rows", x.device, id(position_ids))
        if key not in self._results:
            self._results[key] = tuple(table[position_ids] for table in self(x, seq_len=None)), position_ids
        return self._results[key][0]  # type: ignore[no-any-return]

    def _compute(self, module: nn.Module, call: inspect.BoundArguments) -> Any:
        if not self.runs_eagerly:
            try:
                return module(*call.args, **call.kwargs)
            except Uncapturable:
                self.runs_eagerly = True
        return self._guard.eagerly(lambda: module(*call.args, **call.kwargs))
