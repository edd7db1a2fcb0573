"""The layers of a block that can be quantized, found by structure and not by family."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor, nn

from ..layers.plain_linear import is_plain_linear

Layers = dict[str, nn.Module]
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")


def matrix_of(layer: Any) -> Tensor:
    """[K, N], which is how GPT-2's Conv1D stores it."""
    weight: Tensor = layer.weight.data
    return weight.T if isinstance(layer, nn.Linear) else weight


def linear_layers(block: nn.Module) -> Layers:
    return {name: layer for name, layer in block.named_modules() if _is_linear(layer)}


def quantizable_layers(block: nn.Module, width_multiple: int = 1) -> Layers:
    """A router is small, and its rounding would send tokens to other experts, so it stays dense."""
    return {
        name: layer
        for name, layer in linear_layers(block).items()
        if not _ROUTER.search(name) and not any(width % width_multiple for width in matrix_of(layer).shape)
    }


def stacked_weights(block: nn.Module) -> list[str]:
    """Experts that are held as one tensor of three dimensions."""
    others = (part for part in block.named_modules() if not isinstance(part[1], nn.Conv1d))
    weights = (pair for path, part in others for pair in part.named_parameters(path, recurse=False))
    return [name for name, weight in weights if weight.dim() == 3 and min(weight.shape) > 1]


def _is_linear(layer: nn.Module) -> bool:
    return (isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D") and is_plain_linear(layer)
