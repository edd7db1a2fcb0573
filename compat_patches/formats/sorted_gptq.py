"""GPTQ with act-order, after its rows have been sorted by group. No file has this format.

    qweight      int32 [K * bits / 32, N], as in gptq.py
    input_order  int32 [K]. Row k of qweight belongs to input input_order[k]

    g_idx  1 0 1 0    ->    input_order  1 3 0 2

A group's rows are then neighbours, so the product is the ordinary one, of x[:, input_order].
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .bit_fields import pack_stream, unpack_stream
from .gptq import GptqLayout
from .layout import TensorSpec
from .weight import PackedWeight

_WEIGHTS_PER_BLOCK = 1 << 23  # bounds the temporaries


@dataclass(frozen=True)
class SortedGptqLayout(GptqLayout):
    name = "sorted-gptq"
    tensor_names: ClassVar = {**GptqLayout.tensor_names, "g_idx": "input_order"}
    reorders = GptqLayout

    def tensor_specs(self) -> dict[str, TensorSpec]:
        return {**super().tensor_specs(), "g_idx": TensorSpec((self.in_features,), (torch.int32,))}


def sort_rows(weight: PackedWeight) -> PackedWeight | None:
    """For a weight with act-order. None if its groups differ in size, since sorting would not make them plain."""
    layout = weight.layout
    groups, order = weight.group_index().int().sort(stable=True)
    if not torch.equal(groups, layout.plain_group_index(weight.device)):
        return None
    qweight = _take_rows(weight, order)
    return weight._replace(layout=SortedGptqLayout(*layout.arguments()), qweight=qweight, g_idx=order.int())


def unsort_rows(weight: PackedWeight) -> PackedWeight:
    """The inverse of `sort_rows`."""
    assert weight.input_order is not None
    qweight = _take_rows(weight, weight.input_order.argsort())
    return weight._replace(layout=weight.layout.original(), qweight=qweight, g_idx=weight.group_index())


def without_order(weight: PackedWeight) -> PackedWeight:
    """The sorted rows as an ordinary weight, which takes inputs that are sorted likewise."""
    return weight._replace(layout=weight.layout.original(), g_idx=None)


def _take_rows(weight: PackedWeight, rows: Tensor) -> Tensor:
    """The spare fields of each column's last word keep their place."""
    bits, taken = weight.layout.bits, torch.empty_like(weight.qweight, memory_format=torch.contiguous_format)
    width = max(1, _WEIGHTS_PER_BLOCK // len(rows))
    for source, target in zip(weight.qweight.split(width, 1), taken.split(width, 1)):
        fields = unpack_stream(source, bits)
        fields[: len(rows)] = fields.index_select(0, rows)
        target.copy_(pack_stream(fields, bits)[: len(target)])
    return taken
