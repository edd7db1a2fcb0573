"""Quantizes a dense checkpoint's experts as they are read, one projection of one expert at a time.

Separated, they are linear layers like any other. A checkpoint that stores them stacked is shown to transformers as one
that does not.
"""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compat_patches.editor import Editor, Function

from .._shared.scoped import Overlay
from ..transformers.moe.unfuse import projections_of
from .separate import keeping_dense, separate_experts, separated, without_prefix, wrap_preparation

_FUSED = "_fused_experts"  # on the quantizer, until the weights are read: the empty modules that were replaced, by path


def separate_before_quantizing(module: ModuleType, editor: Editor) -> None:
    def separating(original: Function) -> Function:
        def prepare(self: Any, model: Any, device_map: Any, **kwargs: Any) -> Any:
            if self.pre_quantized:
                return original(self, model, device_map, **kwargs)
            before, is_wanted = dict(model.named_modules()), _is_to_be_quantized(self, model, device_map)
            separate_experts(model, is_wanted)
            vars(self)[_FUSED] = {path: before[each.fused_path] for path, each in separated(model)}
            skipped = {
                path: layer
                for block, experts in separated(model)
                if not is_wanted(experts.fused_path)
                for path, layer in experts.named_modules(prefix=block)
                if isinstance(layer, nn.Linear)
            }
            with keeping_dense(model, skipped):
                return original(self, model, device_map, **kwargs)

        return prepare

    wrap_preparation(module, editor, separating)


def _is_to_be_quantized(quantizer: Any, model: Any, device_map: Any) -> Callable[[str], bool]:
    """By the rule that the quantizer has for a linear layer's path."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    config = quantizer.quantization_config
    skipped = quantizer.get_modules_to_not_convert(model, config.llm_int8_skip_modules, model._keep_in_fp32_modules)
    if config.llm_int8_enable_fp32_cpu_offload and isinstance(device_map, dict):
        skipped += [path for path, device in device_map.items() if device in ("cpu", "disk")]
    return lambda path: should_convert_module(path, skipped)


class _Source(NamedTuple):
    """One of the checkpoint's tensors that go into a stack, and transformers' converter for it, if it needs one."""

    key: str
    tensor: Any  # or a slice of a file. `[...]` reads both
    name: str
    converter: Any
    pattern: str | None


@dataclass
class _Unread:
    """transformers reads a tensor by `[...]`, when its turn has come."""

    read: Callable[[], Tensor]

    def __getitem__(self, _: Any) -> Tensor:
        return self.read()


def split_stacks(module: ModuleType, editor: Editor) -> None:
    def splitting(original: Function) -> Function:
        def load(model: Any, state_dict: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
            if fused := getattr(load_config.hf_quantizer, "__dict__", {}).pop(_FUSED, None):
                state_dict = _with_separate_experts(module, model, state_dict, load_config.weight_mapping or [], fused)
            return original(model, state_dict, load_config, *args, **kwargs)

        return load

    editor.wrap("convert_and_load_state_dict_in_model", splitting, ("model", "state_dict", "load_config"))


def _with_separate_experts(
    loader: ModuleType, model: Any, tensors: dict[str, Any], steps: list[Any], fused: dict[str, Any]
) -> dict[str, Any]:
    """The checkpoint's tensors, with a lazy one for each expert's projection in place of the stacks."""
    tensors = dict(tensors)
    sources = _take_stacks(loader, model, tensors, steps, fused)

    @functools.lru_cache(maxsize=1)  # the blocks are read in turn, and each stays on the host
    def read_block(path: str) -> dict[str, tuple[Tensor, Tensor | None]]:
        filled, names = copy.copy(fused[path]), _projection_names(model.get_submodule(path))
        filled._parameters = {
            stack: _read_stack(model, sources[path][stack], empty) if stack in sources[path] else empty
            for stack, empty in filled._parameters.items()
        }
        return projections_of(filled, lambda stack: names[-1:] if stack == "down_proj" else names[:-1])

    def read(path: str, name: str, is_bias: bool, number: int) -> Tensor:
        stack: Any = read_block(path)[name][is_bias]
        return stack[number].clone(memory_format=torch.contiguous_format)  # type: ignore[no-any-return]

    for path, stacks in sources.items():
        experts = model.get_submodule(path)
        *inward, down = _projection_names(experts)
        for stack in stacks:
            is_bias = stack.endswith("_bias")
            for name in [down] if stack.startswith("down_proj") else inward:
                for number in range(len(experts)):
                    key = f"{path}.{number}.{name}.{'bias' if is_bias else 'weight'}"
                    tensors[key] = _Unread(functools.partial(read, path, name, is_bias, number))
    return tensors


def _take_stacks(
    loader: ModuleType, model: Any, tensors: dict[str, Any], steps: list[Any], fused: dict[str, Any]
) -> dict[str, dict[str, list[_Source]]]:
    """Removes them from `tensors`, and gives them by their experts' path and then by parameter."""
    paths = {without_prefix(model, name): path for path, each in separated(model) for name in (path, each.fused_path)}
    renamings = [step for step in steps if not hasattr(step, "operations")]
    converters = [step for step in steps if hasattr(step, "operations")]
    by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
    sources: dict[str, dict[str, list[_Source]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(tensors, key=loader.dot_natural_key):
        name, pattern = loader.rename_source_key(key, renamings, converters)
        owner, _, stack = without_prefix(model, name).rpartition(".")
        if owner in paths and stack in fused[paths[owner]]._parameters:
            sources[paths[owner]][stack].append(_Source(key, tensors.pop(key), name, by_pattern.get(pattern), pattern))
        elif name.endswith(".gate.weight") and (path := paths.get(f"{owner.removesuffix('.gate')}.experts")):
            router = f"{path.removesuffix('.experts')}.gate.weight"
            if without_prefix(model, router) != without_prefix(model, name):  # 5.0 does not follow a renamed block
                tensors[router] = tensors.pop(key)
    return sources


def _projection_names(experts: Any) -> list[str]:
    return [name for name, child in experts[0].named_children() if isinstance(child, nn.Linear)]


def _read_stack(model: Any, sources: list[_Source], empty: Tensor) -> Tensor:
    """As the dense model would hold it."""
    first, converter = sources[0], sources[0].converter
    tensors: dict[Any, Any] = {source.pattern: [source.tensor[...]] for source in sources}
    for operation in converter.operations if converter else ():
        tensors = operation.convert(
            tensors,
            source_patterns=converter.source_patterns,
            target_patterns=converter.target_patterns,
            full_layer_name=first.name,
            model=Overlay(model, get_parameter=lambda _: empty),  # it may ask for the shape that is needed
            config=model.config,
        )
    (made,) = tensors.values()
    stack: Tensor = made[0] if isinstance(made, list) else made
    if stack.shape != empty.shape:
        raise ValueError(f"{first.key} has shape {tuple(stack.shape)}, but the model needs {tuple(empty.shape)}")
    return stack
