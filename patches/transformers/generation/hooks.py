"""Joins the loops of `generate`, and any other call of a packed decoder. The loops themselves stay transformers'."""

from __future__ import annotations

import importlib
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from compat_patches.decoding.status import Options
from compat_patches.editor import Editor, Function
from compat_patches.graphs.reason import Reason
from compat_patches.kernels.device import GpuInfo, gpu_info
from compat_patches.layers.tracing import is_compiling

from ..._shared.kernel_choice import offer_kernels
from ..._shared.scoped import bound, setting
from . import attachment, context

# Each loop, the parameters that it is known by, and the file and class that join it.
_LOOPS = {
    "_sample": (("input_ids", "logits_processor", "stopping_criteria", "generation_config"), ".call", "GenerateCall"),
    "_beam_search": (("input_ids",), ".beams", "BeamSearchCall"),
    "_assisted_decoding": (("input_ids",), ".assisted", "AssistedCall"),
}


def install(module: ModuleType, editor: Editor) -> None:
    installation = object()  # any change of the variables installs the patches anew, and so retires the graphs
    offer_kernels(editor)
    editor.remark = lambda: attachment.latest_status().of_last_step()
    editor.wrap("GenerationMixin.generate", _for_inference)
    for loop, (parameters, file, name) in _LOOPS.items():
        if loop == "_sample" or hasattr(module.GenerationMixin, loop):
            editor.wrap(f"GenerationMixin.{loop}", partial(_joined_by, file, name, installation), ("self", *parameters))


def join_plain_calls(module: ModuleType, editor: Editor) -> None:
    installation, base = object(), module.PreTrainedModel

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and not torch.is_grad_enabled() and _is_packed_decoder(self):
            tokens = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)), None)
            if tokens is not None and not context.is_bypassed.get() and isinstance(gpu_info(tokens.device), GpuInfo):
                from .forward import replayed

                if (output := replayed(self, installation, args, kwargs)) is not None:
                    return output
        return super(base, self).__call__(*args, **kwargs)

    editor.add("PreTrainedModel.__call__", __call__)


def enable_fusion(module: ModuleType, editor: Editor) -> None:
    def with_fusion(options_for: Function) -> Function:
        def options(model: Any) -> Options:
            return replace(options_for(model), fuse=True)  # type: ignore[no-any-return]

        return options

    offer_kernels(editor)
    editor.remark = lambda: attachment.latest_status().of_fusion()
    editor.of(attachment).wrap("options_for", with_fusion)
    editor.wrap("GenerationMixin.generate", _with_prompt_kernels)


def _with_prompt_kernels(generate: Function) -> Function:
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _has_packed_layers(self) or not isinstance(gpu_info(self.device), GpuInfo):
            return generate(self, *args, **kwargs)
        from .hybrid_prompts import with_prompt_kernels

        with with_prompt_kernels(self):
            return generate(self, *args, **kwargs)

    return run


def _for_inference(generate: Function) -> Function:
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _has_packed_layers(self):
            return generate(self, *args, **kwargs)
        from .without_checkpointing import without_checkpointing
        from .without_cudnn import without_cudnn_sdpa

        with without_cudnn_sdpa(), without_checkpointing(self):
            return generate(self, *args, **kwargs)

    return run


def _joined_by(file: str, name: str, installation: object, loop: Function) -> Function:
    """The class of that name is a context, which has the arguments that the loop is to get."""

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _has_packed_layers(self):
            return loop(self, *args, **kwargs)
        if not isinstance(gpu := gpu_info(self.device), GpuInfo):  # the runner imports Triton
            attachment.status_of(self).note(Reason(gpu))
            return loop(self, *args, **kwargs)
        kind, call = getattr(importlib.import_module(file, __package__), name), bound(loop, self, *args, **kwargs)
        with kind(self, attachment.runner_of(self, installation), dict(call.arguments)) as joined:
            call.arguments.update(joined.loop_arguments())
            with setting(context.longest_answer, joined.most_steps):
                return loop(*call.args, **call.kwargs)

    return run


def _is_packed_decoder(model: Any) -> bool:
    """Whether it holds the list of layers itself. Every model is asked at each call, so one layer speaks for all."""
    lists = (child for child in model._modules.values() if type(child) is nn.ModuleList and len(child))
    return any(_has_packed_layers(layers[-1]) for layers in lists)


def _has_packed_layers(model: Any) -> bool:
    return any(hasattr(type(module), "packed_weight") for module in model.modules())
