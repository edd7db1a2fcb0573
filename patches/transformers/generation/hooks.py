"""Joins `GenerationMixin._sample`, the loop of greedy decoding and of sampling. The loop itself stays transformers'."""

from __future__ import annotations

from dataclasses import replace
from types import ModuleType
from typing import Any

from compat_patches.decoding.status import Options
from compat_patches.editor import Editor, Function
from compat_patches.kernels.device import GpuInfo, gpu_info

from ..._shared.kernel_choice import offer_kernels
from ..._shared.scoped import bound
from . import attachment

_PARAMETERS = ("self", "input_ids", "logits_processor", "stopping_criteria", "generation_config")
_OTHER_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}


def install(module: ModuleType, editor: Editor) -> None:
    offer_kernels(editor)
    editor.remark = lambda: attachment.latest_status().of_last_step()
    editor.wrap("GenerationMixin.generate", _without_cudnn)
    editor.wrap("GenerationMixin._sample", _with_fast_steps, _PARAMETERS)
    for method, name in _OTHER_LOOPS.items():
        if hasattr(module.GenerationMixin, method):
            editor.wrap(f"GenerationMixin.{method}", lambda loop, name=name: _noting_eager(loop, name))  # type: ignore[misc]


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


def _without_cudnn(generate: Function) -> Function:
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _has_packed_layers(self):
            return generate(self, *args, **kwargs)
        from .without_cudnn import without_cudnn_sdpa

        with without_cudnn_sdpa():
            return generate(self, *args, **kwargs)

    return run


def _with_fast_steps(loop: Function) -> Function:
    installation = object()  # any change of the variables installs the patches anew, and so retires the graphs

    def sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _has_packed_layers(self):
            return loop(self, *args, **kwargs)
        if not isinstance(gpu := gpu_info(self.device), GpuInfo):  # the runner imports Triton
            attachment.status_of(self).note(gpu)
            return loop(self, *args, **kwargs)
        from .call import GenerateCall

        call = bound(loop, self, *args, **kwargs)
        with GenerateCall(self, attachment.runner_of(self, installation), dict(call.arguments)) as stand_in:
            call.arguments.update(self=stand_in, stopping_criteria=stand_in.stopping_criteria())
            return loop(*call.args, **call.kwargs)

    return sample


def _noting_eager(loop: Function, name: str) -> Function:
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_packed_layers(self):
            attachment.status_of(self).note(f"it uses {name}")
        return loop(self, *args, **kwargs)

    return run


def _has_packed_layers(model: Any) -> bool:
    return any(hasattr(type(module), "packed_weight") for module in model.modules())
