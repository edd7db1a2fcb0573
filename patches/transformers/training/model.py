"""The methods of `PreTrainedModel` that know only dense layers and transformers' own quantizers."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from compat_patches.editor import Editor, Function
from compat_patches.passes.convert import packed_layers, uncounted_weights

from ..._shared.export import becoming_dense, changes_structure
from ..._shared.scoped import bound


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("PreTrainedModel.num_parameters", _counting_packed_weights, ("self", "only_trainable"))
    if hasattr(module.PreTrainedModel, "dequantize"):  # from transformers 4.41
        editor.wrap("PreTrainedModel.dequantize", _for_packed_layers, ("self",))
    else:
        editor.add("PreTrainedModel.dequantize", _dequantize)


def _counting_packed_weights(original: Function) -> Function:
    def num_parameters(self: Any, *args: Any, **kwargs: Any) -> Any:
        only_trainable = bound(original, self, *args, **kwargs).arguments["only_trainable"]
        return original(self, *args, **kwargs) + (0 if only_trainable else uncounted_weights(self))

    return num_parameters


def _for_packed_layers(original: Function) -> Function:
    def dequantize(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (_dequantize if packed_layers(self) else original)(self, *args, **kwargs)

    return dequantize


def _dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    has_adapter = any("base_layer" in module._modules for module in model.modules())
    if has_adapter and changes_structure(model):
        raise ValueError(
            f"A dense {type(model).__name__} has other modules than a packed one, so it cannot keep the adapter. "
            "Call `merge_and_unload()`, or dequantize before you attach the adapter."
        )
    with becoming_dense(model, dtype):
        return model
