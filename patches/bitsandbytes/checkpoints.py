"""Reads a quantized checkpoint by what it holds, whichever release of transformers wrote it.

transformers 4 packs every `nn.Linear`, routers and experts too. In transformers 5 those are bare parameters.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from compat_patches.editor import Editor, Function
from compat_patches.layers.plain_linear import is_plain_linear

from ..transformers.moe.unfuse import upstream_conversions
from .separate import (
    is_bitsandbytes,
    is_quantized,
    keeping_dense,
    quantizer_in,
    separate_experts,
    without_prefix,
    wrap_preparation,
)

_MARK_OF_A_PACKED_LAYER = re.compile(r"\.(weight\.quant_state\.bitsandbytes__\w+|SCB)$")
_IN_THE_FIRST_EXPERT = re.compile(r"\.0\.\w+$")
_STATE = (
    *("absmax", "quant_map", "nested_absmax", "nested_quant_map"),
    *("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"),
)


def follow_the_checkpoint(module: ModuleType, editor: Editor) -> None:
    def following(original: Function) -> Function:
        def prepare(self: Any, model: Any, device_map: Any, **kwargs: Any) -> Any:
            keys = _keys_in(kwargs.get("checkpoint_files")) if self.pre_quantized else []
            if not keys:
                return original(self, model, device_map, **kwargs)
            blocks = _blocks_of(model, _layers_in(model, keys)[0])
            separate_experts(model, lambda path: without_prefix(model, path) in blocks)

            packed, dense = _layers_in(model, keys)  # again, since a block may now have the checkpoint's name
            kept = {}
            for path, layer in model.named_modules():
                if not isinstance(layer, nn.Linear):
                    continue
                if without_prefix(model, path) in dense or not is_plain_linear(layer):  # as a router is not
                    kept[path] = layer
                elif without_prefix(model, path) in packed:
                    layer.__class__ = nn.Linear  # transformers 5 passes over a subclass, such as Falcon's
            with keeping_dense(model, kept):
                return original(self, model, device_map, **kwargs)

        return prepare

    wrap_preparation(module, editor, following)
    # That would separate Llama 4's experts whatever the checkpoint holds, and for good.
    editor.wrap(f"{quantizer_in(module)}._convert_model_for_quantization", lambda _: lambda self, model: None)


def _keys_in(files: list[str] | None) -> list[str]:
    from transformers.modeling_utils import load_state_dict

    from ..transformers.loading.attempt import current_attempt

    if not files:
        return list(((attempt := current_attempt.get()) and attempt.options.get("state_dict")) or ())
    return [key for file in files for key in load_state_dict(file, map_location="meta")]


def _layers_in(model: Any, keys: list[str]) -> tuple[set[str], set[str]]:
    """The model's paths for the checkpoint's packed layers, and for its dense ones."""
    path_of, packed = _path_finder(model, upstream_conversions(model)), _packed_layers(keys)
    layers = [key.removesuffix(".weight") for key in sorted(keys) if key.endswith(".weight")]
    paths = {layer: path_of(layer) for layer in layers}
    return {paths[each] for each in layers if each in packed}, {paths[each] for each in layers if each not in packed}


def _blocks_of(model: Any, layers: set[str]) -> set[str]:
    """The fused modules that these layers are experts of. On 5.0, only stacking renames Mixtral's block."""
    from ..transformers.loading.v5 import merged_names  # which cannot be imported before transformers is

    firsts = [layer for layer in layers if _IN_THE_FIRST_EXPERT.search(layer)]
    stacks = merged_names(model, [f"{layer}.weight" for layer in firsts])
    return {*(_IN_THE_FIRST_EXPERT.sub("", layer) for layer in firsts), *(name.rpartition(".")[0] for name in stacks)}


def _packed_layers(keys: Iterable[str]) -> set[str]:
    return {key[: mark.start()] for key in keys if (mark := _MARK_OF_A_PACKED_LAYER.search(key))}


def _path_finder(model: Any, steps: list[Any]) -> Callable[[str], str]:
    renamings = [step for step in steps if not hasattr(step, "operations")]

    def path_of(layer: str) -> str:
        name = functools.reduce(lambda name, step: step.rename_source_key(name)[0], renamings, f"{layer}.weight")
        return without_prefix(model, name).removesuffix(".weight")

    return path_of


def expand_routers(module: ModuleType, editor: Editor) -> None:
    """And any other packed weight whose place in the model is a bare parameter. A router is a few thousand numbers."""

    def expanding(original: Function) -> Function:
        def load(model: Any, state_dict: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
            if is_bitsandbytes(load_config.hf_quantizer):
                state_dict = dict(state_dict)
                dense = {without_prefix(model, path) for path, m in model.named_modules() if not is_quantized(m)}
                path_of = _path_finder(model, load_config.weight_mapping or [])
                for layer in sorted(_packed_layers(state_dict)):
                    if path_of(layer) in dense:
                        state_dict[f"{layer}.weight"] = _take_dense(state_dict, layer, load_config.dtype)
            return original(model, state_dict, load_config, *args, **kwargs)

        return load

    editor.wrap("convert_and_load_state_dict_in_model", expanding, ("model", "state_dict", "load_config"))


def _take_dense(tensors: dict[str, Any], layer: str, dtype: torch.dtype) -> Tensor:
    """Removes the layer's tensors, and gives the weight that they stand for."""
    from bitsandbytes import functional

    codes = tensors.pop(f"{layer}.weight")[...]
    if f"{layer}.SCB" in tensors:
        if (order := tensors.pop(f"{layer}.weight_format", None)) is not None and order[...].any():
            raise ValueError(f"{layer}.weight_format is not 0, and bitsandbytes no longer reads its tiled orders")
        return functional.int8_vectorwise_dequant(codes, tensors.pop(f"{layer}.SCB")[...]).to(dtype)  # type: ignore[no-any-return]
    state = {name: tensors.pop(key)[...] for name in _STATE if (key := f"{layer}.weight.{name}") in tensors}
    return functional.dequantize_4bit(codes, functional.QuantState.from_dict(state, codes.device))  # type: ignore[no-any-return]
