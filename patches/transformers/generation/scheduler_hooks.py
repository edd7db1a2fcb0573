"""Joins a step of continuous batching. batching.py serves it."""

from __future__ import annotations

import functools
import gc
import importlib
import weakref
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
import transformers
from packaging.version import Version

from compat_patches.editor import Editor, Function
from compat_patches.kernels.device import GpuInfo, gpu_info

from ..._shared.scoped import Overlay, setting, substituted
from . import context, hooks
from .read_slots import listed_by_page

_ATTRIBUTE = "_batches"  # of the scheduler's mask, which is all that every hook sees
_was_paused = ContextVar("was_paused", default=False)  # the scheduler's thread, since its last step
_skips_collections = ContextVar("skips_collections", default=False)


def install(module: ModuleType, editor: Editor) -> None:
    if Version(transformers.__version__) >= Version("5.17"):  # earlier releases keep their own step
        editor.wrap("ContinuousBatchProcessor._generation_step", _serving, ("self", "model"))
        inputs = importlib.import_module(".input_outputs", module.__package__)
        editor.of(inputs).wrap("build_attention_mask", _put_off, ("attention_mask",))
        editor.of(inputs).wrap("ContinuousBatchingIOs.prepare_batch_tensors", _listing_pages)
        editor.wrap("ContinuousBatchingManager.stop", functools.partial(_collecting_if_needed, module))
        editor.wrap("ContinuousBatchingManager.join", _after_waking)
        if hasattr(module.ContinuousBatchingManager, "pause"):
            editor.wrap("BackgroundThreadStatus.pause_and_wait", _noting_a_pause)


def _serving(step: Function) -> Function:
    def run(self: Any, model: Any) -> None:
        masks = _masks_of(self.inputs_and_outputs)
        # Without a mask it has flash attention, and with padding it captures or compiles its own step.
        is_plain = masks and not self.model_runner.pad_inputs and not self.use_async_batching
        if not is_plain or not hooks._has_packed_layers(model) or not isinstance(gpu_info(model.device), GpuInfo):
            step(self, model)
            return
        from .batching import Batches
        from .call import is_foreign_around_decoder

        own: Any = vars(masks[0])
        batches = own[_ATTRIBUTE] = own.get(_ATTRIBUTE) or Batches()
        states = [each.state for each in self.inputs_and_outputs.requests_in_batch]
        batches.most_steps = max((each.max_new_tokens or 1 << 20) - each.generated_len() for each in states)
        goes_on = batches.was_replayed and all(each.generated_len() for each in states) and not _was_paused.get()
        processors = list(self.logit_processor.logits_processor)
        batches.is_settled = goes_on and (batches.is_settled or not is_foreign_around_decoder(model, processors))
        batches.was_replayed = False
        _was_paused.set(False)
        with setting(context.serving, batches):
            step(self, model)
        if batches.build_mask is not None:  # the step has gone past us, and lacked its mask
            batches.catch_up()
            step(self, model)

    return run


def _noting_a_pause(pause: Function) -> Function:
    def run(self: Any) -> None:
        _was_paused.set(True)
        pause(self)

    return run


def _put_off(build: Function) -> Function:
    """As long as steps are replayed, nobody reads the mask."""

    def run(attention_mask: Any, *args: Any, **kwargs: Any) -> None:
        batches = vars(attention_mask).get(_ATTRIBUTE)
        if batches is None or not batches.was_replayed:
            build(attention_mask, *args, **kwargs)
            return
        batches.build_mask = functools.partial(build, attention_mask.detach(), *args, **kwargs)

    return run


def _listing_pages(prepare: Function) -> Function:
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(getattr(vars(mask).get(_ATTRIBUTE), "was_replayed", False) for mask in _masks_of(self)):
            return prepare(self, *args, **kwargs)
        with listed_by_page(self):
            return prepare(self, *args, **kwargs)

    return run


def _masks_of(inputs: Any) -> list[Any]:
    return list((getattr(inputs, "attention_mask", None) or {}).values())


def _collecting_if_needed(module: ModuleType, stop: Function) -> Function:
    """To free its cache, it runs Python's collector up to twice. That takes as long as a hundred replays."""

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.batch_processor is None or not hooks._has_packed_layers(self.model):
            return stop(self, *args, **kwargs)
        large = [weakref.ref(getattr(self.batch_processor, name)) for name in ("cache", "inputs_and_outputs")]
        with substituted(module, gc=Overlay(gc, collect=_collect)), setting(_skips_collections, True):
            result = stop(self, *args, **kwargs)
        if self.batch_processor is None and any(each() is not None for each in large):
            gc.collect()
            torch.cuda.empty_cache()
        return result

    return run


def _collect() -> int:
    return 0 if _skips_collections.get() else gc.collect()


def _after_waking(join: Function) -> Function:
    """In release 5.17, an idle loop takes a tenth of a second to notice that it is to stop."""

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self, "_has_new_requests") and hooks._has_packed_layers(self.model):
            self._has_new_requests.set()
        return join(self, *args, **kwargs)

    return run
