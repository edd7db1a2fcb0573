"""The form in which a weight runs fastest where it is, and the way back to the form in which it was loaded."""

from __future__ import annotations

import torch

from ..formats import Layout, PackedWeight
from ..formats.cpu_blocks import CpuBlocks, from_blocks, to_blocks
from ..formats.sorted_gptq import sort_rows, unsort_rows
from . import cpu, triton
from .interface import WeightSpec


def faster_form(weight: PackedWeight, preference: str, may_sort: bool) -> PackedWeight | None:
    """None if there is none. Only `qweight` and `g_idx` are new tensors."""
    spec = WeightSpec.of(weight)
    if triton.obstacle(spec, torch.float16, preference) is None:
        return sort_rows(weight) if spec.act_order and may_sort else None
    if spec.device.type != "cpu" or preference == "torch":
        return None
    in_order = sort_rows(weight) if spec.act_order else weight  # an expert too: the grouped kernel does not run here
    if in_order is not None and cpu.suits(spec.layout):
        return to_blocks(in_order)
    return in_order if spec.act_order else None


def original_form(weight: PackedWeight) -> PackedWeight:
    """The exact inverse of `faster_form`. A `g_idx` without act-order does not come back."""
    weight = from_blocks(weight) if is_tied_to_this_cpu(weight.layout) else weight
    return weight if weight.input_order is None else unsort_rows(weight)


def is_tied_to_this_cpu(layout: Layout) -> bool:
    return isinstance(layout, CpuBlocks)
