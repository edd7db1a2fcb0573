"""Where the packed tensors of several weights are, as a table that the kernels read on the GPU. See jit/table.py."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ....formats import PackedWeight
from ...device import GpuInfo, gpu_info
from ...interface import Unavailable, WeightSpec, operands
from ..runtime import failures
from ..runtime.memory import is_readable
from .operands import kernel_dtypes, scalar_operands
from .schedules import PipelinedTile


class NotGroupable(Exception):
    """Says why one launch cannot take these weights together."""


class WeightTable(NamedTuple):
    """Holds addresses, not weights. It is valid for as long as every tensor stays where it is."""

    parts: tuple[WeightSpec, ...]
    experts: int
    entries: Tensor
    views: tuple[Tensor, ...]  # of the entries, under the dtype of each operand
    any_int32: Tensor  # for a routing that is not read

    def arguments(self, tile: object) -> tuple[Tensor, ...]:
        """A kernel's tensors after its scratch memory, where there are no experts."""
        return self.views if isinstance(tile, PipelinedTile) else (*self.views, self.entries, self.any_int32)

    def followed_by(self, other: WeightTable) -> WeightTable:
        """A new table with the experts of both. They must have the same parts, and no gaps."""
        spec, scalars = self.parts[0], scalar_operands(self.parts[0].layout)
        units = [dtype.itemsize if index in scalars else 16 for index, dtype in enumerate(spec.dtypes)]
        with torch.inference_mode(False):
            table = self.entries.new_empty(len(self.entries) + len(other.entries), len(units))
            shifts = ([(own.entries.data_ptr() - table.data_ptr()) // unit for unit in units] for own in (self, other))
            rows = (own.entries + table.new_tensor(shift) for own, shift in zip((self, other), shifts))
            table.copy_(torch.cat([own.view(len(self.parts), -1, len(units)) for own in rows], 1).flatten(0, 1))
            views = tuple(map(table.view, kernel_dtypes(spec)))
            return WeightTable(self.parts, self.experts + other.experts, table, views, table.view(torch.int32))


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
    kind_of = {spec: _with_width(spec, 0) for spec in specs}
    if len({spec.device for spec in kind_of}) > 1:
        raise NotGroupable("the weights are on several devices")
    inputs = {spec.layout.in_features for spec in kind_of}
    if len(inputs) > 1 or any(len({weight.layout.out_features for weight in part}) > 1 for part in parts):
        raise NotGroupable("the weights differ in size")
    if any(spec.layout.reorders for spec in kind_of):
        raise NotGroupable("a weight is reordered for a kernel of its own")
    if specs[0].device.type == "meta":
        raise NotGroupable("a tensor is offloaded")
    for spec in kind_of:
        if not _can_be_grouped(spec):
            raise NotGroupable(f"the grouped kernel cannot read {spec.layout} in place")

    kinds = [kind_of[spec] for spec in specs]
    return tuple(
        address_table(
            tuple(_with_width(kind, part[0].layout.out_features) for part in parts),
            [weight if own == kind else None for weight, own in zip(weights, kinds)],
        )
        for kind in dict.fromkeys(kind_of.values())
    )


def address_table(parts: tuple[WeightSpec, ...], weights: Sequence[PackedWeight | None]) -> WeightTable:
    """Of each part's experts in turn. None leaves a gap: no tensor is at a distance of 0 from the table."""
    spec, scalars = parts[0], scalar_operands(parts[0].layout)
    with torch.inference_mode(False):  # the table outlives the call that first needs it
        table = torch.empty(len(weights), len(spec.dtypes), dtype=torch.int64, device=spec.device)
        origin = table.data_ptr()

        def distance(index: int, tensor: Tensor) -> int:
            if index not in scalars and not is_readable(tensor):
                raise NotGroupable("a tensor is not contiguous or not aligned")
            return (tensor.data_ptr() - origin) // (tensor.element_size() if index in scalars else 16)

        gap, positions = [0] * len(spec.dtypes), range(len(spec.dtypes))
        rows = [list(map(distance, positions, operands(each, spec.act_order))) if each else gap for each in weights]
        table.copy_(torch.tensor(rows, device="cpu"))
        views = tuple(map(table.view, kernel_dtypes(spec)))
        return WeightTable(parts, len(weights) // len(parts), table, views, table.view(torch.int32))


def _with_width(spec: WeightSpec, out_features: int) -> WeightSpec:
    return spec._replace(layout=replace(spec.layout, out_features=out_features))


def _can_be_grouped(spec: WeightSpec) -> bool:
    """True where Triton does not run at all. Whoever would launch the kernel learns that, and says why."""
    if isinstance(gpu_info(spec.device), GpuInfo):
        with contextlib.suppress(Unavailable), failures.building(spec.device):
            from ..formats import has_tiling, tiling_of

            return has_tiling(spec.layout) and tiling_of(spec.layout).can_be_grouped()
    return True
