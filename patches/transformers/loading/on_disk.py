"""Layers that are offloaded to disk, and that no file holds under their own names, such as the experts of a stack.

accelerate could not find their tensors. So they get views of the checkpoint's memory map, which stay on disk as well.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from compat_patches.checkpoints.build import PackedLayer
from compat_patches.checkpoints.files import Checkpoint


class _Tensors(Mapping[str, Tensor]):
    """Where the files are not mapped, the codes are read for each call."""

    def __init__(self, layer: PackedLayer, checkpoint: Checkpoint) -> None:
        self._key, self._tensors = layer.key, layer.tensors
        self._checkpoint = checkpoint if checkpoint.unread else None

    def __getitem__(self, name: str) -> Tensor:
        tensor, key = self._tensors[name], f"{self._key}.{name}"
        return self._checkpoint.read([key])[key] if self._checkpoint and tensor.is_meta else tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def lend(layer: PackedLayer, checkpoint: Checkpoint) -> None:
    """Call once accelerate has hooked the model."""
    own: Any = layer.module._hf_hook
    for hook in getattr(own, "hooks", [own]):
        if getattr(hook, "offload", False):
            tensors: Any = _Tensors(layer, checkpoint)
            hook.weights_map = ChainMap(tensors, hook.weights_map)
