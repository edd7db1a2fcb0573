"""Hands a packed layer to FSDP, and tells the layers that are spread over processes from those that are whole."""

from __future__ import annotations

from torch import nn

from ..layers.linear import PackedModule


def hand_to_fsdp(layer: PackedModule) -> None:
    """FSDP shards parameters only. They have the checkpoint's names and form, so FSDP's ways to save all work."""
    for name, part in layer.storage.parts().items():
        # These are small. Each new copy of g_idx would be read on the host, and FSDP cannot shard a lone scale.
        if part.declared != "g_idx" and getattr(layer, name).numel() > 1:
            layer.make_parameter(name)
    vars(layer)["is_held_by_fsdp"] = True


def is_held_by_fsdp(layer: nn.Module) -> bool:
    return "is_held_by_fsdp" in vars(layer)


def is_divided(layer: nn.Module) -> bool:
    """Whether it is a `TensorParallelLinear`, whose file needs a recent torch to import."""
    return "shard" in vars(layer)
