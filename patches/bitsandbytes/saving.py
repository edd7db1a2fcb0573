"""A quantized layer's `state_dict` already has the checkpoint's form, so saving only has to rename it.

transformers would also reverse the step that read it, and any that split or joined its weight while that was dense.
"""

from __future__ import annotations

import re
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function

from .._shared.scoped import substituted
from .separate import is_bitsandbytes, is_quantized


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("revert_weight_conversion", _sparing_quantized_layers, ("model", "state_dict"))


def _sparing_quantized_layers(original: Function) -> Function:
    def revert(model: Any, *args: Any, **kwargs: Any) -> Any:
        steps = getattr(model, "_weight_conversions", None)
        if not steps or not is_bitsandbytes(getattr(model, "hf_quantizer", None)):
            return original(model, *args, **kwargs)
        weights = "\n".join(f"{path}.weight" for path, layer in model.named_modules() if is_quantized(layer))
        with substituted(model, _weight_conversions=[step for step in steps if not _computes(step, weights)]):
            return original(model, *args, **kwargs)

    return revert


def _computes(step: Any, weights: str) -> bool:
    return hasattr(step, "operations") and any(re.search(target, weights) for target in step.target_patterns)
