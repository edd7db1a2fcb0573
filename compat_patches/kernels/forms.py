"""The layout in which a weight runs fastest where it is."""

from __future__ import annotations

import torch

from ..formats import GptqLayout, SortedGptqLayout
from ..formats.reordered import ReorderedLayout
from . import cpu, triton
from .interface import WeightSpec


def faster_layout(spec: WeightSpec, dtype: torch.dtype, preference: str, may_sort: bool) -> ReorderedLayout | None:
    """For a model of this dtype. None if the weight's own is the fastest. With act-order, its rows are sorted."""
    can_sort = spec.act_order and type(spec.layout) is GptqLayout
    in_order = SortedGptqLayout(*spec.layout.arguments()) if can_sort else None
    if triton.obstacle(spec, torch.float16, preference) is None:
        return in_order if may_sort else None
    if spec.device.type != "cpu" or preference == "torch":
        return None
    return cpu.layout_for(spec.layout, dtype) or in_order  # an expert too: the grouped kernel does not run here


def waits_for_a_call(spec: WeightSpec, preference: str) -> bool:
    """A model that is loaded on the CPU is often on its way to a GPU, so it is reordered only once it runs there."""
    return spec.device.type == "cpu" and triton.obstacle(spec, torch.float16, preference) is not None
