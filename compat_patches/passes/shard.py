"""Divides a packed layer among processes: for tensor parallelism, or by handing its tensors to FSDP."""

from __future__ import annotations

from typing import Any

from ..layers.linear import PackedModule
from ..layers.reordering import Reordering


def hand_to_fsdp(layer: PackedModule) -> None:
    """FSDP shards parameters only. g_idx stays whole: it is small, and each new copy would be read on the host."""
    if isinstance(layer, Reordering):
        layer.forbid_reordering()
    for field, name in layer.layout.tensor_names.items():
        if field != "g_idx":
            layer.make_parameter(name)


def is_sharded(layer: Any) -> bool:
    return "division" in vars(layer) or hasattr(layer.qweight, "placements")
