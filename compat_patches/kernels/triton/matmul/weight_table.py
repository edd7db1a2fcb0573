"""Where the packed tensors of several weights are, as a table that the grouped kernel reads on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ....formats import INPUTS, PackedWeight
from ...interface import WeightSpec, operands
from ..runtime.memory import is_readable
from .tiles import tiling_of

_GAP = [0] * 5  # no tensor is at a distance of 0 from the table


class NotGroupable(Exception):
    """Says why one launch cannot take these weights together."""


class WeightTable(NamedTuple):
    """Holds addresses, not weights. It is valid for as long as every tensor stays where it is."""

    parts: tuple[WeightSpec, ...]
    experts: int
    entries: Tensor
    views: tuple[Tensor, ...]  # of the entries, under the dtype of each operand


def weight_table(parts: Sequence[Sequence[PackedWeight]]) -> WeightTable:
    """For weights that a single launch must take."""
    table, *others = weight_tables(parts)
    if others:
        raise NotGroupable("the weights differ in format, bits, groups or bias")
    return table


def weight_tables(parts: Sequence[Sequence[PackedWeight]]) -> tuple[WeightTable, ...]:
    """From [parts][experts] weights. It writes to the GPU from the host, so no graph may be capturing.

    A kernel is compiled for one format, width of code and group size. So each such kind of weight gets a table of its
    own, with gaps where the others are.
    """
    weights = [weight for part in parts for weight in part]
    specs = list(map(WeightSpec.of, weights))
    rows = [operands(weight, spec.act_order) for weight, spec in zip(weights, specs)]
    kind_of = {spec: _with_width(spec, 0) for spec in specs}
    if len({spec.device for spec in kind_of}) > 1:
        raise NotGroupable("the weights are on several devices")
    inputs = {spec.layout.in_features for spec in kind_of}
    if len(inputs) > 1 or any(len({weight.layout.out_features for weight in part}) > 1 for part in parts):
        raise NotGroupable("the weights differ in size")
    if any(spec.layout.reorders for spec in kind_of):
        raise NotGroupable("a weight is reordered for a kernel of its own")
    if any(spec.layout.grouped_axis != INPUTS for spec in kind_of):
        raise NotGroupable("the groups of a weight run along its outputs")
    if any(tiling_of(spec.layout).padded_layout() != spec.layout for spec in kind_of):
        raise NotGroupable("the kernel cannot read layers of these sizes in place")
    if specs[0].device.type == "meta" or not all(is_readable(tensor) for row in rows for tensor in row):
        raise NotGroupable("a tensor is offloaded, not contiguous or not aligned")

    kinds = [kind_of[spec] for spec in specs]
    return tuple(
        _table(
            tuple(_with_width(kind, part[0].layout.out_features) for part in parts),
            [row if own == kind else None for row, own in zip(rows, kinds)],
        )
        for kind in dict.fromkeys(kind_of.values())
    )


def _with_width(spec: WeightSpec, out_features: int) -> WeightSpec:
    return spec._replace(layout=replace(spec.layout, out_features=out_features))


def _table(parts: tuple[WeightSpec, ...], rows: Sequence[tuple[Tensor, ...] | None]) -> WeightTable:
    with torch.inference_mode(False):  # the table outlives the call that first needs it
        table = torch.empty(len(rows), len(_GAP), dtype=torch.int64, device=parts[0].device)
        origin = table.data_ptr()
        distances = [[(tensor.data_ptr() - origin) // 16 for tensor in row] if row else _GAP for row in rows]
        table.copy_(torch.tensor(distances, device="cpu"))
        return WeightTable(parts, len(rows) // len(parts), table, tuple(map(table.view, parts[0].dtypes)))
