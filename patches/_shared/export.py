"""Turns a packed model into the one that transformers itself would build, with the same weights."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from compat_patches.checkpoints.files import first_of
from compat_patches.passes.convert import is_packed
from compat_patches.passes.dequantize import dequantize_layers, fold_activation_scales, is_scaled_activation

_MARKS_OF_A_MODEL = ("hf_quantizer", "quantization_method", "is_quantized", "_weight_conversions", "stored_stacks")
_MARKS_OF_A_CONFIG = ("quantization_config", "_pre_quantization_dtype")


@contextlib.contextmanager
def becoming_dense(model: Any, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Inside, every layer is an `nn.Linear` under its old name, so that adapters can be merged into it."""
    if unreadable := [path for path, module in model.named_modules() if _is_unreadable(module)]:
        raise ValueError(
            f"Cannot dequantize {first_of(unreadable)}: these layers run on their library's own code. "
            "Set COMPAT_PATCHES_KERNELS=triton, and load the model again without fusing it."
        )
    is_trainable = all(parameter.requires_grad for parameter in model.parameters())
    blocks = _unfused_blocks(model).values()
    layers = [[layer for layer in experts.modules() if is_packed(layer)] for experts in blocks]
    largest_block = max((sum(layer.in_features * layer.out_features for layer in each) for each in layers), default=0)
    dequantize_layers(model, dtype, spare_weights=largest_block)
    forget_quantization(model)
    vars(model)["_was_dequantized"] = True
    if dtype is not None:
        for parameter in model.parameters():  # not the buffers: a rotary embedding's stay in float32
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
    yield
    fold_activation_scales(model)
    if _needs_own_modules(model):
        with torch.device("meta"):
            _restore_own_modules(model, type(model)(model.config))
    if is_trainable:
        model.requires_grad_(True)


def dequantize_model(model: Any, dtype: torch.dtype | None = None) -> Any:
    has_adapter = any("base_layer" in module._modules for module in model.modules())
    if has_adapter and _changes_structure(model):
        raise ValueError(
            f"A dense {type(model).__name__} has other modules than a packed one, so it cannot keep the adapter. "
            "Call `merge_and_unload()`, or dequantize before you attach the adapter."
        )
    with becoming_dense(model, dtype):
        return model


def was_dequantized(model: nn.Module) -> bool:
    return "_was_dequantized" in vars(model)


def _changes_structure(model: Any) -> bool:
    """Whether `becoming_dense` ends by replacing modules, which no adapter may then be attached to."""
    return _needs_own_modules(model) or any(map(is_scaled_activation, model.modules()))


def _is_unreadable(module: nn.Module) -> bool:
    return "qweight" in module._buffers and not is_packed(module)


def forget_quantization(model: nn.Module) -> None:
    for module in model.modules():
        for name in _MARKS_OF_A_MODEL:
            vars(module).pop(name, None)
        for name in vars(module).pop("unused_buffers", ()):
            del module._buffers[name]
        for name in _MARKS_OF_A_CONFIG:
            getattr(vars(module).get("config"), "__dict__", {}).pop(name, None)


def _unfused_blocks(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if "fused_path" in vars(module)}


def _needs_own_modules(model: Any) -> bool:
    """A packed model has separate experts where transformers 5 stacks them, and no `Conv1D`, as GPT-2 has."""
    return bool(_unfused_blocks(model)) or hasattr(sys.modules[type(model).__module__], "Conv1D")


@torch.no_grad()
def _restore_own_modules(model: nn.Module, empty: nn.Module) -> None:
    for path in list(_unfused_blocks(model)):  # only the paths, so that each block is freed in its turn
        experts: Any = model.get_submodule(path)
        fused = empty.get_submodule(experts.fused_path)
        _stack_experts(experts, fused)
        _restore_block_name(model, path, experts.fused_path)
        _replace(model, experts.fused_path, fused)
    for path, conv in empty.named_modules():
        if type(conv).__name__ == "Conv1D" and isinstance(linear := model.get_submodule(path), nn.Linear):
            conv.weight, conv.bias = nn.Parameter(linear.weight.T.contiguous(), requires_grad=False), linear.bias
            _replace(model, path, conv)


def _replace(model: nn.Module, path: str, module: nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, module.train(model.training))


def _stack_experts(experts: Any, fused: Any) -> None:
    """The inverse of unfuse.py's `_unfused`."""
    interleaved = getattr(experts[0], "interleaved", False)
    projections = [[layer for layer in expert.children() if isinstance(layer, nn.Linear)] for expert in experts]

    def joined(parts: list[Tensor]) -> Tensor:
        return torch.stack(parts, 1 if interleaved else 0).flatten(0, 1)

    for name, empty in list(fused.named_parameters()):
        part = slice(-1, None) if name.startswith("down_proj") else slice(-1)
        kind = "bias" if name.endswith("_bias") else "weight"
        stack = projections[0][0].weight.new_empty(empty.shape)
        is_transposed = kind == "weight" and getattr(fused, "is_transposed", True)
        for place, layers in zip(stack.mT if is_transposed else stack, projections):
            place.copy_(joined([getattr(layer, kind) for layer in layers[part]]))
        setattr(fused, name, nn.Parameter(stack, requires_grad=False))


def _restore_block_name(model: nn.Module, path: str, fused_path: str) -> None:
    """The block is registered under the checkpoint's name for it, such as `block_sparse_moe` for `mlp`."""
    *parents, stored, _ = path.split(".")
    own, layer = fused_path.split(".")[-2], model.get_submodule(".".join(parents))
    if own != stored:
        del vars(layer)[own]
        for key in list(layer._modules):
            layer._modules[own if key == stored else key] = layer._modules.pop(key)
