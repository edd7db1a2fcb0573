"""Keeps a layer dense if the model's own code reads its `weight`, as LongCat's router does.

Quantized, that would be the bare codes. A cast of the input to `weight.dtype` would round it to integers.
"""

from __future__ import annotations

import copy
from types import ModuleType
from typing import Any

import torch
from torch import nn

from compat_patches.editor import Editor, Function

from .readers import layers_that_are_read
from .rounding import values_of
from .separate import is_quantized, keeping_dense, quantizer_in, wrap_preparation


def install(module: ModuleType, editor: Editor) -> None:
    wrap_preparation(module, editor, _sparing)
    editor.wrap(f"{quantizer_in(module)}._process_model_after_weight_loading", _expanding, ("self", "model"))


def _sparing(original: Function) -> Function:
    def prepare(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        read = {} if self.pre_quantized else layers_that_are_read(model, _bits(self))
        with keeping_dense(model, read):
            result = original(self, model, *args, **kwargs)
            _note_as_skipped(self, model, [path for path in read if is_quantized(model.get_submodule(path))])
        return result

    return prepare


def _expanding(original: Function) -> Function:
    """For a checkpoint that holds such a layer packed."""

    def finish(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        packed = {
            path: layer for path, layer in layers_that_are_read(model, _bits(self)).items() if is_quantized(layer)
        }
        with keeping_dense(model, {path: _dense(layer, model.dtype) for path, layer in packed.items()}):
            _note_as_skipped(self, model, list(packed))
        return original(self, model, *args, **kwargs)

    return finish


def _bits(quantizer: Any) -> int:
    return 8 if quantizer.quantization_config.load_in_8bit else 4


def _note_as_skipped(quantizer: Any, model: Any, paths: list[str]) -> None:
    """So that a save loads without this patch. The caller's own config stays as it is."""
    if paths:
        quantizer.modules_to_not_convert = [*quantizer.modules_to_not_convert, *paths]
        config = model.config.quantization_config = quantizer.quantization_config = copy.copy(
            quantizer.quantization_config
        )
        config.llm_int8_skip_modules = quantizer.modules_to_not_convert


def _dense(layer: Any, dtype: torch.dtype) -> nn.Linear:
    dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta").train(layer.training)
    dense.weight, dense.bias = nn.Parameter(values_of(layer).to(dtype)), layer.bias
    return dense
