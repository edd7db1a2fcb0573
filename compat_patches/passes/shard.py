"""Hands a packed layer to FSDP, and tells the layers that are spread over processes from those that are whole."""

from __future__ import annotations

from torch import nn

from ..layers.linear import PackedModule
from ..layers.reordering import Reordering
from ..layers.repacking import Repacking


def hand_to_fsdp(layer: PackedModule) -> None:
    """FSDP shards parameters only. They get the checkpoint's names and form, so that FSDP's ways to save all work."""
    if isinstance(layer, Reordering):
        layer.forbid_reordering()
    names = list(layer.layout.tensor_names.values())
    if isinstance(layer, Repacking):
        layer.undo_repacking()
        names = list(layer.storage.specs())
    for name in names:
        if not name.endswith("g_idx"):  # which is small, and each new copy of which would be read on the host
            layer.make_parameter(name)
    vars(layer)["is_held_by_fsdp"] = True


def is_held_by_fsdp(layer: nn.Module) -> bool:
    return "is_held_by_fsdp" in vars(layer)


def is_divided(layer: nn.Module) -> bool:
    """Whether it is a `DividedLinear`, whose file needs a recent torch to import."""
    return "division" in vars(layer)
