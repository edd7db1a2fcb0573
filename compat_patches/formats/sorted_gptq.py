"""GPTQ with act-order, after its rows have been sorted by group. No file has this format.

    qweight      int32 [K * bits / 32, N], as in gptq.py
    input_order  int32 [K]. Row k of qweight belongs to input input_order[k]

    g_idx  1 0 1 0    ->    input_order  1 3 0 2

A group's rows are then neighbours, so the product is the ordinary one, of x[:, input_order].
"""

from __future__ import annotations

import torch
from torch import Tensor

from .affine import AffineLayout, read_again
from .bit_fields import pack_stream, unpack_stream
from .fingerprint import fingerprint, notes_on
from .gptq import GptqLayout
from .reordered import ReorderedLayout
from .weight import PackedWeight

_WEIGHTS_PER_BLOCK = 1 << 23  # bounds the temporaries


class SortedGptqLayout(ReorderedLayout, GptqLayout):
    name, reorders = "sorted-gptq", GptqLayout

    def reorder(self, qweight: Tensor, order: Tensor | None) -> Tensor:
        assert order is not None
        return take_rows(qweight, self.bits, order)

    def restore(self, qweight: Tensor, order: Tensor | None) -> Tensor:
        assert order is not None
        return take_rows(qweight, self.bits, order.argsort())


def sorting_order(layout: AffineLayout, g_idx: Tensor) -> Tensor | None:
    """None if the groups differ in size, since sorting would not make them plain."""
    groups, order = g_idx.int().sort(stable=True)
    return order.int() if torch.equal(groups, layout.plain_group_index(g_idx.device)) else None


def still_sorts(order: Tensor, g_idx: Tensor | None, layout: AffineLayout) -> bool:
    """Whether the order is the one for the values that g_idx has now. The answer is noted, to spare the GPU a wait."""
    if g_idx is None or (g_idx.shape, g_idx.device) != (order.shape, order.device):
        return False
    notes, values = notes_on(order), fingerprint(g_idx)
    if values is not None and notes.get("sorts") != values:
        read_again(g_idx)
        if (current := sorting_order(layout, g_idx)) is None or not torch.equal(current, order):
            return False
        notes["sorts"] = values
    return True


def in_current_order(weight: PackedWeight) -> PackedWeight:
    """The weight itself, unless its g_idx was changed after the sorting. Then a passing copy that is not sorted."""
    layout, tensors, order = weight.layout, weight.tensors, weight.input_order
    if order is None or not isinstance(layout, ReorderedLayout) or still_sorts(order, tensors.get("g_idx"), layout):
        return weight
    others = {name: tensor for name, tensor in tensors.items() if name != "input_order"}
    return PackedWeight(layout.original(), {**others, "qweight": layout.restore(weight.codes, order)}, weight.bias)


def without_order(weight: PackedWeight) -> PackedWeight:
    """The sorted rows as an ordinary weight, which takes inputs that are sorted likewise."""
    tensors = weight.tensors
    plain = {"qweight": tensors["qweight"], "scales": tensors["scales"], "zeros": tensors["zeros"]}
    return PackedWeight(weight.layout.original(), plain, weight.bias)


def take_rows(qweight: Tensor, bits: int, rows: Tensor) -> Tensor:
    """The spare fields of each column's last word keep their place."""
    taken, width = torch.empty_like(qweight, memory_format=torch.contiguous_format), _WEIGHTS_PER_BLOCK // len(rows)
    for source, target in zip(qweight.split(max(1, width), 1), taken.split(max(1, width), 1)):
        fields = unpack_stream(source, bits)
        fields[: len(rows)] = fields.index_select(0, rows)
        target.copy_(pack_stream(fields, bits)[: len(target)])
    return taken
