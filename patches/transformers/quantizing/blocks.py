"""Finds a model's decoder blocks, by structure and not by family."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import Any, NamedTuple

from torch import nn

from compat_patches.layers.linear import PackedModule
from compat_patches.quantizing.linears import linear_layers, matrix_of, quantizable_layers

from ..._shared.scoped import substituted


class Blocks(NamedTuple):
    path: str
    modules: nn.ModuleList

    def named(self) -> Iterator[tuple[str, nn.Module]]:
        return ((f"{self.path}.{number}", block) for number, block in enumerate(self.modules))

    def only(self, *blocks: nn.Module) -> AbstractContextManager[None]:
        """Hides the others, so that what is written for a whole model can work on a block at a time."""
        shown = {name: block for name, block in self.modules.named_children() if block in blocks}
        return substituted(self.modules, _modules=shown)

    def inputs(self, width_multiple: int = 1) -> dict[str, int]:
        """How many each layer has that would be quantized, by its path."""
        return {
            f"{path}.{name}": len(matrix_of(layer))
            for path, block in self.named()
            for name, layer in quantizable_layers(block, width_multiple).items()
        }

    def packed_names(self) -> tuple[list[str], bool]:
        """The packed layers' names within a block, and whether any matrix of a block is left dense."""
        layers = [pair for block in self.modules for pair in block.named_modules()]
        packed = dict.fromkeys(name for name, layer in layers if isinstance(layer, PackedModule))
        return list(packed), any(weight.dim() > 1 for weight in self.modules.parameters())


def find_blocks(model: Any, path: str | None = None) -> Blocks:
    """Unless the user names it, the list of blocks is the one nearest to the text's embedding, and then the largest."""
    if model.main_input_name != "input_ids" or (model.config.is_encoder_decoder and path is None):
        raise ValueError(f"Cannot quantize {type(model).__name__}: it is not a decoder of text.")
    if getattr(model.config, "rescale_every", 0) > 0:
        raise ValueError(f"Cannot quantize {type(model).__name__}: with `rescale_every`, it changes its own weights.")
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
    return _with_own_weights(Blocks(path, lists[path]))


def _with_own_weights(blocks: Blocks) -> Blocks:
    owners: dict[int, str] = {}
    for path, block in blocks.named():
        for name, layer in linear_layers(block).items():
            if (owner := owners.setdefault(id(layer.weight), f"{path}.{name}")) != f"{path}.{name}":
                raise ValueError(f"Cannot quantize {path}.{name}: it shares its weight with {owner}.")
    return blocks
