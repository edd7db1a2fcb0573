"""The methods of `PreTrainedModel` that know only dense layers and transformers' own quantizers."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function
from compat_patches.passes.convert import packed_layers, uncounted_weights

from ..._shared.export import dequantize_model
from ..._shared.scoped import bound


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("PreTrainedModel.num_parameters", _counting_packed_weights, ("self", "only_trainable"))
    if hasattr(module.PreTrainedModel, "dequantize"):  # from transformers 4.41
        editor.wrap("PreTrainedModel.dequantize", _for_packed_layers, ("self",))
    else:
        editor.add("PreTrainedModel.dequantize", dequantize_model)


def _counting_packed_weights(original: Function) -> Function:
    def num_parameters(self: Any, *args: Any, **kwargs: Any) -> Any:
        only_trainable = bound(original, self, *args, **kwargs).arguments["only_trainable"]
        return original(self, *args, **kwargs) + (0 if only_trainable else uncounted_weights(self))

    return num_parameters


def _for_packed_layers(original: Function) -> Function:
    def dequantize(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (dequantize_model if packed_layers(self) else original)(self, *args, **kwargs)

    return dequantize
