"""Refuses a quantization that cannot end well before it starts, and a damaged model before it is saved or used."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from torch import nn

from compat_patches.editor import Editor, Function

from .._shared.quantizing.refusals import require_finite, require_other_folder, require_packable
from .._shared.replaced_folder import loading_one_model
from .block_layers import block_layers, is_packed
from .loading import checking_checkpoint


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("BaseGPTQForCausalLM.quantize", _checking_input, ("self", "examples"))
    editor.wrap("BaseGPTQForCausalLM.save_quantized", _checking_result, ("self", "save_dir"))
    editor.wrap("BaseGPTQForCausalLM.from_quantized", functools.partial(checking_checkpoint, module))
    editor.wrap("BaseGPTQForCausalLM.from_quantized", functools.partial(loading_one_model, tries=1))


def _checking_input(original: Function) -> Function:
    def quantize(self: Any, examples: Any, *args: Any, **kwargs: Any) -> Any:
        examples = list(examples)
        if not examples:
            raise ValueError("The calibration data is empty.")
        for number, example in enumerate(examples):
            tokens = example["input_ids"]
            if 0 in getattr(tokens, "shape", [len(tokens)]):
                raise ValueError(f"Calibration example {number} has no tokens.")
        if not self.quantized:  # which upstream refuses
            _require_known_layers(self)
            require_finite(self.model, "quantize")
        return original(self, examples, *args, **kwargs)

    return quantize


def _require_known_layers(wrapper: Any) -> None:
    """Upstream skips, without a word, the layers of its list that it does not find."""
    layers = _listed_dense_layers(wrapper)
    found = {name for _, name, _ in layers}
    for group in wrapper.inside_layer_modules:
        if found.isdisjoint(group):
            raise ValueError(f"Cannot quantize this {wrapper.model_type} model: it has no unquantized {group[0]}.")
    for number, name, layer in layers:
        # GPT-2's Conv1D stores its weight transposed.
        outputs, inputs = layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.shape[1::-1]
        group_size, where = wrapper.quantize_config.group_size, f"{name} in layer {number}"
        require_packable(where, inputs, outputs, inputs if group_size == -1 else group_size)
        if inputs % 32:
            raise ValueError(f"Cannot quantize {where}: its {inputs} inputs are not a multiple of 32.")


def _checking_result(original: Function) -> Function:
    def save_quantized(self: Any, save_dir: str, *args: Any, **kwargs: Any) -> Any:
        require_other_folder(self.model, save_dir)
        if self.quantized:
            for number, name, _ in _listed_dense_layers(self):
                raise ValueError(
                    f"Cannot save the model: its config calls {name} in layer {number} quantized, and it is not."
                )
            require_finite(self.model, "save")
        return original(self, save_dir, *args, **kwargs)

    return save_quantized


def _listed_dense_layers(wrapper: Any) -> list[tuple[int, str, Any]]:
    listed = {name for group in wrapper.inside_layer_modules for name in group}
    return [(n, name, layer) for n, name, layer in block_layers(wrapper) if name in listed and not is_packed(layer)]
