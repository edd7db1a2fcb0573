"""A rotary embedding computes on the device of the activations that it is given.

Its tables follow the input and its arithmetic is untouched, so the values are those of a model
that was on that device all along. Upstream's own fix, from 4.50, leaves out `position_ids`,
several families and remote code.
"""

from __future__ import annotations

import inspect
import re
import sys
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function
from compat_patches.record import Unrelated

_ROTARY_NAME = re.compile(r"Rotary|Ro[Pp][Ee](?![a-z])")


def install(module: ModuleType, editor: Editor) -> None:
    names = [name for name, value in list(vars(module).items()) if _is_rotary(value, module)]
    if not names:
        raise Unrelated(f"{module.__name__} has no rotary embedding")
    from .rotary_inputs import following_input  # a remote tokenizer or a TensorFlow model may have no torch

    for name in names:
        editor.wrap(f"{name}.forward", following_input)


def follow_awq_layers(module: ModuleType, editor: Editor) -> None:
    """AutoAWQ computes the embeddings once and spreads the layers over all GPUs. Before 0.2.8 it does not move them."""
    from .rotary_inputs import moved

    def before_each_layer(original: Function) -> Function:
        def get_input_feat(self: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
            embeddings = self.module_kwargs.get("position_embeddings")
            if isinstance(embeddings, tuple):
                device = next(layer.parameters()).device
                self.module_kwargs["position_embeddings"] = tuple(moved(part, device) for part in embeddings)
            return original(self, layer, *args, **kwargs)

        return get_input_feat

    editor.wrap("AwqQuantizer._get_input_feat", before_each_layer, ("self", "layer"))


def is_rotary_class(kind: type) -> bool:
    return _ROTARY_NAME.search(kind.__name__) is not None and "Attention" not in kind.__name__


def _is_rotary(value: object, module: ModuleType) -> bool:
    return (
        isinstance(value, type)
        and is_rotary_class(value)
        and value.__module__ == module.__name__
        and inspect.isfunction(vars(value).get("forward"))
        and "torch.nn" in sys.modules
        and issubclass(value, sys.modules["torch.nn"].Module)
    )
