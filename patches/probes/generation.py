from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any

import torch

from compat_patches.kernels.device import GpuInfo, gpu_info
from compat_patches.record import CannotCheck

from .conditions import best_device
from .loading import load_with_ours
from .tiny import TOKENS, assert_logits, write_checkpoint

_STEPS = 24


def _awq_model() -> Any:
    folder = Path(tempfile.mkdtemp())
    write_checkpoint(folder)
    return load_with_ours(folder)


def fast_generate(load: Callable[[], Any] = _awq_model) -> None:
    calls = _calls_of("LlamaDecoderLayer", load)
    assert calls < _STEPS, f"Python ran a decoder layer {calls} times for {_STEPS} tokens"


def fused_decoding() -> None:
    """The prefill and the check of the graph run each of the two MLPs once, and recognising it runs it on the CPU."""
    calls = _calls_of("LlamaMLP", _awq_model)
    assert calls <= 4, f"the MLPs' own code ran {calls} times on the GPU"


def _calls_of(class_name: str, load: Callable[[], Any]) -> int:
    """How often that class's `forward` runs on the GPU in one call of `generate`, which must be right too."""
    if not isinstance(gpu := gpu_info(torch.device(best_device())), GpuInfo):
        raise CannotCheck(f"our Triton kernels do not run, because {gpu}")
    model, calls = load(), []
    kind = next(type(module) for module in model.modules() if type(module).__name__ == class_name)
    forward = kind.forward

    def counting(self: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        calls.append(hidden_states.is_cuda)
        return forward(self, hidden_states, *args, **kwargs)

    kind.forward = counting
    for module in model.modules():  # accelerate 1.1 hooks a bitsandbytes model, and keeps the old method
        if type(module) is kind and "_old_forward" in vars(module):
            module._old_forward = MethodType(counting, module)
    lengths = {"min_new_tokens": _STEPS, "max_new_tokens": _STEPS}
    out = model.generate(TOKENS.to(model.device), **lengths, output_logits=True, return_dict_in_generate=True)
    kind.forward = forward
    with torch.no_grad():
        expected = model(out.sequences[:, :-1]).logits[:, -_STEPS:]
    assert_logits(torch.stack(out.logits, 1).float(), expected.float(), "generate's steps")
    return sum(calls)
