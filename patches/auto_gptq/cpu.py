"""auto-gptq without a GPU. Its algorithm needs none, but it names `cuda:0` and waits for it."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from compat_patches.editor import Editor, Function

from .._shared.scoped import Overlay, substituted

_TORCH = Overlay(torch, cuda=Overlay(torch.cuda, is_available=lambda: True, synchronize=lambda: None))


def in_model(module: ModuleType, editor: Editor) -> None:
    editor.wrap("BaseGPTQForCausalLM.from_pretrained", _without_a_gpu(module, torch=_TORCH))
    editor.wrap("BaseGPTQForCausalLM.quantize", _without_a_gpu(module, CUDA_0=torch.device("cpu")))
    editor.wrap("BaseGPTQForCausalLM.generate", _without_cpu_autocast, ("self",))


def in_solver(module: ModuleType, editor: Editor) -> None:
    editor.wrap("GPTQ.fasterquant", _without_a_gpu(module, torch=_TORCH))


def _without_a_gpu(module: ModuleType, **names: object) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with substituted(module, **({} if torch.cuda.device_count() else names)):
                return original(*args, **kwargs)

        return call

    return wrap


def _without_cpu_autocast(original: Function) -> Function:
    """On the CPU, autocast means bfloat16, which it cannot mix with the model's float16."""

    def generate(self: Any, **kwargs: Any) -> Any:
        if self.device.type != "cpu":
            return original(self, **kwargs)
        with torch.inference_mode():
            return self.model.generate(**kwargs)

    return generate
