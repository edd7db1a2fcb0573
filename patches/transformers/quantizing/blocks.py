"""Finds a model's decoder blocks, and the layers in them to quantize, by structure and not by family."""

from __future__ import annotations

import re
from itertools import takewhile
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from compat_patches.layers.linear import PackedModule
from compat_patches.layers.plain_linear import is_plain_linear

_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")


class Blocks(NamedTuple):
    path: str
    modules: nn.ModuleList

    def packed_names(self) -> tuple[list[str], bool]:
        """The packed layers' names within a block, and whether any matrix of a block is left dense."""
        layers = [pair for block in self.modules for pair in block.named_modules()]
        packed = dict.fromkeys(name for name, layer in layers if isinstance(layer, PackedModule))
        return list(packed), any(weight.dim() > 1 for weight in self.modules.parameters())


def find_blocks(model: Any, path: str | None) -> Blocks:
    """Unless the user names it, the list of blocks is the one nearest to the text's embedding, and then the largest."""
    modules = dict(model.named_modules())
    lists = {name: part for name, part in modules.items() if isinstance(part, nn.ModuleList) and linear_layers(part)}
    if path is None and lists:
        embedding = next(name for name, part in modules.items() if part is model.get_input_embeddings()).split(".")

        def rank(name: str) -> tuple[int, int]:
            shared = takewhile(lambda pair: pair[0] == pair[1], zip(embedding, name.split(".")))
            return len(list(shared)), sum(weight.numel() for weight in lists[name].parameters())

        path = max(lists, key=rank)
    if path is None or path not in lists:
        raise ValueError(
            f"Cannot quantize {type(model).__name__}: it has no list of blocks with linear layers"
            + (f" at block_name_to_quantize={path!r}." if path else ".")
        )
    return Blocks(path, lists[path])


def linear_layers(block: nn.Module) -> dict[str, nn.Module]:
    layers = ((name, layer) for name, layer in block.named_modules() if isinstance(layer, (nn.Linear, Conv1D)))
    return {name: layer for name, layer in layers if is_plain_linear(layer)}


def quantizable_layers(block: nn.Module) -> dict[str, nn.Module]:
    """A router is small, and its rounding would send tokens to other experts, so it stays dense."""
    return {name: layer for name, layer in linear_layers(block).items() if not _ROUTER.search(name)}


def stacked_weights(block: nn.Module) -> list[str]:
    """Experts that are held as one tensor of three dimensions."""
    others = (part for part in block.named_modules() if not isinstance(part[1], nn.Conv1d))
    weights = (pair for path, part in others for pair in part.named_parameters(path, recurse=False))
    return [name for name, weight in weights if weight.dim() == 3 and min(weight.shape) > 1]
