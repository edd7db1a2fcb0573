"""Where the packed tensors of several weights are, as a table that the grouped kernel reads on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import PackedWeight
from ..interface import WeightSpec, operands
from .memory import is_readable
from .tiles import tiling_of


class NotGroupable(Exception):
    """Says why one launch cannot take these weights together."""


class WeightTable(NamedTuple):
    """Holds addresses, not weights. It is valid for as long as every tensor stays where it is."""

    parts: tuple[WeightSpec, ...]
    experts: int
    entries: Tensor
    views: tuple[Tensor, ...]  # of the entries, under the dtype of each operand
    plain_order: Tensor | None  # the g_idx of those weights that are not in act-order, if others are


def weight_table(parts: Sequence[Sequence[PackedWeight]]) -> WeightTable:
    """From [parts][experts] weights. It writes to the GPU from the host, so no graph may be capturing."""
    weights = [weight for part in parts for weight in part]
    specs = list(map(WeightSpec.of, weights))
    layout, device = specs[0].layout, specs[0].device
    index = next((weight.g_idx for weight, spec in zip(weights, specs) if spec.act_order), None)
    plain_order = None if index is None else layout.plain_group_index(device).to(index.dtype)
    if index is not None:
        weights = [w if spec.act_order else w._replace(g_idx=plain_order) for w, spec in zip(weights, specs)]
    rows = [operands(weight, index is not None) for weight in weights]
    specs = [
        spec._replace(act_order=index is not None, dtypes=tuple(tensor.dtype for tensor in row))
        for spec, row in zip(specs, rows)
    ]
    by_part = tuple(specs[:: len(parts[0])])
    if len({spec._replace(layout=replace(spec.layout, out_features=0)) for spec in set(specs)}) > 1:
        raise NotGroupable("the weights differ in format, bits, groups, bias or device")
    if specs != [spec for spec in by_part for _ in parts[0]]:
        raise NotGroupable("the experts differ in size")
    if any(tiling_of(spec.layout).padded_layout() != spec.layout for spec in by_part):
        raise NotGroupable("the kernel cannot read layers of these sizes in place")
    if device.type == "meta" or not all(is_readable(tensor) for row in rows for tensor in row):
        raise NotGroupable("a tensor is offloaded, not contiguous or not aligned")

    with torch.inference_mode(False):  # the table outlives the call that first needs it
        table = torch.empty(len(rows), 5, dtype=torch.int64, device=device)
        distances = [[(tensor.data_ptr() - table.data_ptr()) // 16 for tensor in row] for row in rows]
        table.copy_(torch.tensor(distances, device="cpu"))
        return WeightTable(by_part, len(parts[0]), table, tuple(map(table.view, by_part[0].dtypes)), plain_order)
