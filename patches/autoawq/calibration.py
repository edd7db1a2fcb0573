"""AutoAWQ records the first layer's arguments once and replays them through every layer. This keeps them valid."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager, ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from compat_patches.editor import Editor, Function

from .._shared.quantizing.models import NN_WITH_RECORDER, recall_offloaded_weights
from .._shared.scoped import substituted
from .cpu import refuse_without_backup


def install(module: ModuleType, editor: Editor) -> None:
    def recording(original: Function) -> Function:
        def init_quant(self: Any, *args: Any, **kwargs: Any) -> Any:
            recall_offloaded_weights(self.model)
            with substituted(module, nn=NN_WITH_RECORDER), _moving_what_there_is(self.awq_model):
                return original(self, *args, **kwargs)

        return init_quant

    editor.wrap("AwqQuantizer.init_quant", recording, ("self",))
    editor.wrap("AwqQuantizer.quantize", _with_replayable_arguments, ("self",))
    editor.wrap("AwqQuantizer._module_forward", _chunking_arguments_too, ("self", "x", "module", "module_kwargs"))
    refuse_without_backup(module, editor)


def _with_replayable_arguments(original: Function) -> Function:
    def quantize(self: Any) -> Any:
        arguments = self.module_kwargs
        cache_class = importlib.import_module("transformers.cache_utils").Cache
        for name, value in arguments.items():
            if isinstance(value, cache_class):  # each replay would attend to all those before it
                arguments[name] = None
        if "use_cache" in arguments:
            arguments["use_cache"] = False
        if arguments.get("position_embeddings") is None and not hasattr(self.model.base_model, "rotary_emb"):
            arguments["position_embeddings"] = ()  # or 0.2.9 asks a model such as OPT for its rotary embedding
        with _moving_what_there_is(self.awq_model):
            return original(self)

    return quantize


class _NothingToMove:
    def to(self, device: Any) -> _NothingToMove:
        return self


def _moving_what_there_is(family: Any) -> AbstractContextManager[None]:
    """From 0.2.7.post2, `move_embed` moves the decoder's rotary embedding, which before transformers 4.45 it lacks."""
    move = family.move_embed

    def move_embed(model: Any, device: Any) -> None:
        with ExitStack() as loans:
            for decoder in {part.base_model for part in model.modules() if hasattr(type(part), "base_model")}:
                if not hasattr(decoder, "rotary_emb"):
                    loans.enter_context(substituted(decoder, rotary_emb=_NothingToMove()))
            move(model, device)

    return substituted(family, move_embed=move_embed)


def _chunking_arguments_too(original: Function) -> Function:
    def module_forward(self: Any, x: Tensor, module: Any, module_kwargs: dict[str, Any]) -> Any:
        size = self.n_parallel_calib_samples
        if size is None or size >= len(x) or not module_kwargs:
            return original(self, x, module, module_kwargs)
        outputs = []
        for start in range(0, len(x), size):
            arguments = {name: _chunk(value, start, start + size, len(x)) for name, value in module_kwargs.items()}
            outputs.append(original(self, x[start : start + size], module, arguments))
        return torch.cat(outputs)

    return module_forward


def _chunk(value: Any, start: int, stop: int, samples: int) -> Any:
    """What belongs to these samples. A mask has one row for each, ALiBi one for each head, and positions are shared."""
    if isinstance(value, tuple):
        return tuple(_chunk(part, start, stop, samples) for part in value)
    if not isinstance(value, Tensor) or value.dim() < 2 or len(value) % samples:
        return value
    rows = len(value) // samples
    return value[start * rows : stop * rows]
