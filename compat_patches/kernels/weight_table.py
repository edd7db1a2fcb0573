"""Where each expert's packed tensors are, as a table that the grouped kernel reads on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .layouts import Layout, Packed, check_bias, check_weights, is_act_order, is_readable


class Kind(NamedTuple):
    """What the weights of a table have in common, and what its compiled kernels depend on."""

    layout: Layout
    parts: int
    experts: int
    act_order: bool
    has_bias: bool
    types: tuple[torch.dtype, ...]


class WeightTable(NamedTuple):
    """Holds addresses, not weights. It is valid for as long as every tensor stays where it is."""

    kind: Kind
    views: tuple[Tensor, ...]
    plain_order: Tensor | None  # the g_idx of those weights that are not in act-order, if others are


def weight_table(parts: Sequence[Sequence[Packed]]) -> WeightTable | None:
    """From [parts][experts] weights. None if they differ in kind, or if the kernel cannot read one in place."""
    weights = [weight for part in parts for weight in part]
    for weight in weights:
        check_weights(*weight[:5])
        check_bias(weight.layout, weight.bias, weight.qweight)
    layout, device = weights[0].layout, weights[0].qweight.device
    reordered = [w.g_idx if w.g_idx is not None and is_act_order(w.layout, w.g_idx) else None for w in weights]
    index = next((g_idx for g_idx in reordered if g_idx is not None), None)
    plain_order = None
    if index is not None:
        plain_order = torch.arange(layout.in_features, dtype=index.dtype, device=device) // layout.group_size

    # A kernel gets the scales in place of a tensor that it will not read.
    rows = [
        (w.qweight, w.scales, w.zeros, _first_of(g_idx, plain_order, w.scales), _first_of(w.bias, w.scales))
        for w, g_idx in zip(weights, reordered)
    ]
    kinds = {(w.layout, w.qweight.device, w.bias is None, *(t.dtype for t in row)) for w, row in zip(weights, rows)}
    if len(kinds) > 1 or not all(is_readable(tensor) for row in rows for tensor in row):
        return None

    table = torch.empty(len(rows), 5, dtype=torch.int64, device=device)
    distances = [[(tensor.data_ptr() - table.data_ptr()) // 16 for tensor in row] for row in rows]
    table.copy_(torch.tensor(distances, device="cpu"))
    types = tuple(tensor.dtype for tensor in rows[0])
    kind = Kind(layout, len(parts), len(parts[0]), index is not None, weights[0].bias is not None, types)
    return WeightTable(kind, tuple(map(table.view, types)), plain_order)


def _first_of(*tensors: Tensor | None) -> Tensor:
    return next(tensor for tensor in tensors if tensor is not None)
