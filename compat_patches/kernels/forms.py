"""The form in which a weight runs fastest where it is, and the way back to the form in which it was loaded."""

from __future__ import annotations

import torch

from ..formats import PackedWeight
from ..formats.sorted_gptq import sort_rows, unsort_rows
from . import triton
from .interface import WeightSpec


def faster_form(weight: PackedWeight, preference: str, may_sort: bool) -> PackedWeight | None:
    """None if there is none. Only `qweight` and `g_idx` are new tensors."""
    spec = WeightSpec.of(weight)
    if triton.obstacle(spec, torch.float16, preference) is None:
        return sort_rows(weight) if spec.act_order and may_sort else None
    return None


def original_form(weight: PackedWeight) -> PackedWeight:
    """The exact inverse of `faster_form`."""
    return unsort_rows(weight)
