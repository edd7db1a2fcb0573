"""Which modules of a model's decoder layers hold weights, by their names within a layer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def block_layers(wrapper: Any) -> Iterator[tuple[int, str, Any]]:
    """Each packed layer, dense matrix or router of a `BaseGPTQForCausalLM`, with its decoder layer's number."""
    for number, layer in enumerate(wrapper.model.get_submodule(wrapper.layers_block_name)):
        for name, module in layer.named_modules():
            if is_packed(module) or any(weight.dim() > 1 for weight in module.parameters(recurse=False)):
                yield number, name, module


def is_packed(layer: object) -> bool:
    return hasattr(layer, "QUANT_TYPE")
