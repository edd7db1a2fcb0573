"""Launches any Triton kernel on the GPU that holds its tensors.

`kernel[grid]` is the one entry that plain, autotuned and heuristic kernels share in every release,
and it comes before an autotuner's benchmark. torch.compile does not go through it.
This runs while Triton is half imported, and for users without torch, so it imports neither.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("KernelInterface.__getitem__", _guarded, ("self", "grid"))


def _guarded(original: Function) -> Function:
    def with_grid(self: Any, grid: Any) -> Any:
        launch, torch = original(self, grid), sys.modules.get("torch")
        if torch is None or torch.cuda.device_count() < 2:
            return launch

        def launch_on_tensors_device(*args: Any, **kwargs: Any) -> Any:
            # A tensor descriptor or a reinterpreted tensor has the real one as its `base`.
            arguments = [getattr(argument, "base", argument) for argument in (*args, *kwargs.values())]
            holders = [t.device.index for t in arguments if isinstance(t, torch.Tensor) and t.is_cuda]
            # With a tensor on the current GPU, the others are its author's business: they may be peers.
            if not holders or torch.cuda.current_device() in holders:
                return launch(*args, **kwargs)
            with torch.cuda.device(holders[0]):
                return launch(*args, **kwargs)

        return launch_on_tensors_device

    return with_grid
