"""One run of transformers' `from_pretrained`, watched from inside by hooks.py."""

from __future__ import annotations

import copy
import inspect
from contextvars import ContextVar
from typing import Any

import torch

from compat_patches.checkpoints.checks import faults_of_dense_load, faults_of_fit, faults_of_gaps, refuse
from compat_patches.checkpoints.files import Checkpoint
from compat_patches.editor import Function
from compat_patches.passes.prepare import prepare

from ..._shared.scoped import setting
from .names import names_in_model
from .parallel import awaits_broadcast
from .quantizer import PackedQuantizer
from .release import release

current_attempt: ContextVar[Attempt | None] = ContextVar("attempt", default=None)


class Attempt:
    """For a model that is dense, or quantized by a method that is not ours. It only watches for dropped layers."""

    quantizer: PackedQuantizer | None = None  # which takes the place of the one that transformers would pick

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self._returned: Any = None

    def run(self, load: Function) -> Any:
        with setting(current_attempt, self):
            return load(**self.options)

    def load_weights(self, load: Function, call: inspect.BoundArguments) -> Any:
        """Called in place of `_load_pretrained_model`, which is `load`."""
        if self._returned is not None:  # this time, an adapter's weights
            return load(*call.args, **call.kwargs)
        self._returned = self._load_weights(load, call)
        return self._returned

    def _load_weights(self, load: Function, call: inspect.BoundArguments) -> Any:
        returned = load(*call.args, **call.kwargs)
        outcome = release.read_outcome(returned)
        refuse(*faults_of_dense_load(call.arguments["model"], outcome.missing, outcome.unexpected))
        return returned


class PackedAttempt(Attempt):
    """For a checkpoint that one of our dialects reads, with our quantizer or with transformers' own."""

    def __init__(
        self, options: dict[str, Any], checkpoint: Checkpoint, quantizer: PackedQuantizer | None = None
    ) -> None:
        # transformers pops from the dictionaries that it is given, and there may be a second attempt.
        super().__init__({key: copy.copy(value) if type(value) is dict else value for key, value in options.items()})
        self._checkpoint, self.quantizer = checkpoint, quantizer

    def run(self, load: Function) -> Any:
        default_dtype = torch.get_default_dtype()
        try:
            with release.while_loading():
                loaded = super().run(load)
        except Exception:
            torch.set_default_dtype(default_dtype)  # transformers leaves it changed
            raise
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        refuse(*faults_of_gaps(_unloaded(model, release.read_outcome(self._returned).missing)))
        prepare(model)
        return loaded

    def _load_weights(self, load: Function, call: inspect.BoundArguments) -> Any:
        if self.quantizer is not None:  # ours has made its layers to fit
            return self.quantizer.load_weights(load, call)
        model = call.arguments["model"]
        names = names_in_model(model, self._checkpoint.tensors, self.options.get("key_mapping"))
        refuse(*faults_of_fit(model, self._checkpoint, names))
        return load(*call.args, **call.kwargs)


def _unloaded(model: Any, missing: Any) -> list[str]:
    is_offloaded = {"cpu", "disk"} & set(map(str, getattr(model, "hf_device_map", {}).values()))
    may_be_empty = is_offloaded or awaits_broadcast()
    empty = [] if may_be_empty else [name for name, parameter in model.named_parameters() if parameter.is_meta]
    return [name for name in {*missing, *empty} if not is_new_head(model, name)]


def is_new_head(model: Any, name: str) -> bool:
    """Whoever loads a language model as a classifier means to train the head, and transformers tells them to."""
    if model.can_generate() or type(model).__name__ in (model.config.architectures or ()):
        return False
    top = name.partition(".")[0]
    return model.base_model is not model and top != model.base_model_prefix and hasattr(model, top)
