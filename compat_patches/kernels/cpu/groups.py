"""Both operators take 8 from each code, and want groups of one size.

weight = (code - 8) * scale + offset,    where offset = (8 - zero) * scale
"""

from __future__ import annotations

import math

from torch import Tensor

from ...formats import AffineLayout, Layout, PackedWeight

_LARGEST_GROUP = 256


def group_size(layout: Layout) -> int:
    """A power of two. A larger group, or one of another size, is passed as several with the same scale."""
    return math.gcd(layout.group_size, layout.in_features, _LARGEST_GROUP)


def scales_and_offsets(weight: PackedWeight, centre: int = 8) -> tuple[Tensor, Tensor]:
    """Each is float32 [K / group size, N]. `centre` is what the caller takes from each code."""
    layout, scales = weight.layout, weight.tensors["scales"].detach().float()
    assert isinstance(layout, AffineLayout)
    offsets = (centre - layout.unpack_zeros(weight.tensors["zeros"].detach()).float()).mul_(scales)
    if group_size(layout) == layout.group_size:
        return scales, offsets
    groups = layout.plain_group_index(weight.device)[:: group_size(layout)]
    return scales.index_select(0, groups), offsets.index_select(0, groups)


def rows_of(x: Tensor, order: Tensor | None) -> Tensor:
    """[M, K], contiguous, with the inputs in the order of the codes."""
    rows = x.detach().reshape(-1, x.shape[-1])
    return rows.contiguous() if order is None else rows.index_select(1, order)
