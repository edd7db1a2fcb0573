"""Keeps some tensors of a checkpoint from transformers while it places the others.

Its work for each tensor takes a minute for a large MoE model, and grows with the square of their number on 4.46.
It would also reserve memory for them that such small tensors cannot use.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from transformers import modeling_utils

from compat_patches.checkpoints.build import PackedLayer
from compat_patches.checkpoints.files import Checkpoint
from compat_patches.editor import Function

from ..._shared.scoped import Overlay, setting, substituted

_withheld: ContextVar[Collection[str]] = ContextVar("withheld", default=())


@contextmanager
def withholding(
    layers: Sequence[PackedLayer], checkpoint: Checkpoint, call: inspect.BoundArguments, opens_files: bool
) -> Iterator[None]:
    """Edits this call of `_load_pretrained_model`. `opens_files` if it does so itself, not by `load_state_dict`."""
    readers = {"load_state_dict": _reading_the_rest(modeling_utils.load_state_dict)}
    if opens_files:
        readers["safe_open"] = _listing_the_rest(vars(modeling_utils)["safe_open"])
    keys = {checkpoint.origin(f"{layer.key}.{name}").key for layer in layers for name in layer.tensors}
    for layer in layers:  # which takes them out of `state_dict()`, so that they are not missed
        layer.module._non_persistent_buffers_set.update(layer.tensors)
    with setting(_withheld, keys), substituted(modeling_utils, **readers):
        for name in ("state_dict", "loaded_keys"):
            if call.arguments.get(name) is not None:
                call.arguments[name] = _rest(call.arguments[name])
        if index := call.arguments.get("sharded_metadata"):
            lists = {name: _rest(index[name]) for name in ("all_checkpoint_keys", "weight_map")}
            call.arguments["sharded_metadata"] = {**index, **lists}
        yield
    for layer in layers:
        layer.module._non_persistent_buffers_set.difference_update(layer.tensors)


def _rest(keyed: Any) -> Any:
    withheld = _withheld.get()
    if not withheld:  # another thread's load
        return keyed
    if isinstance(keyed, Mapping):
        return {key: value for key, value in keyed.items() if key not in withheld}
    return [key for key in keyed if key not in withheld]


def _reading_the_rest(load_state_dict: Function) -> Function:
    return lambda *args, **kwargs: _rest(load_state_dict(*args, **kwargs))


def _listing_the_rest(safe_open: Function) -> Function:
    def open_file(*args: Any, **kwargs: Any) -> Any:
        file = safe_open(*args, **kwargs)
        return Overlay(file, keys=lambda: _rest(file.keys())) if _withheld.get() else file

    return open_file
