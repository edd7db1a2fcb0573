"""auto-gptq turns weight initialisation off to load faster. This turns it back on afterwards."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch

from compat_patches.editor import Editor, Function

from .._shared.scoped import substituted


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("BaseGPTQForCausalLM.from_pretrained", _restoring)
    editor.wrap("BaseGPTQForCausalLM.from_quantized", _restoring)


def _restoring(original: Function) -> Function:
    def load(*args: Any, **kwargs: Any) -> Any:
        functions = {name: getattr(torch.nn.init, name) for name in ("kaiming_uniform_", "uniform_", "normal_")}
        modeling = sys.modules["transformers.modeling_utils"]  # transformers 4 has a switch of its own
        switch = getattr(modeling, "_init_weights", True)
        with substituted(torch.nn.init, **functions), substituted(modeling, _init_weights=switch):
            return original(*args, **kwargs)

    return load
