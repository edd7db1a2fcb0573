"""Several layers that take the same input, such as q, k and v, in one launch. Their weights stay where they are."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ....formats import PackedWeight, SortedGptqLayout
from ....formats.sorted_gptq import without_order
from ..ops.gather import gather_for
from ..runtime.memory import readable
from .heuristics import MOST_PIPELINED_ROWS
from .plan import plan_for
from .product import Weights
from .weight_table import NotGroupable, weight_table


class MergedLinear:
    """Holds a table of addresses, so it is valid only while the weights stay where they are."""

    def __init__(self, weights: Sequence[PackedWeight]) -> None:
        self._order = _shared_order(weights)
        if self._order is not None:
            weights = list(map(without_order, weights))
        self._table = weight_table([[weight] for weight in weights])
        if self._table.parts[0].act_order:
            raise NotGroupable("act-order has a faster kernel of its own")

    def __call__(self, x: Tensor) -> Tensor | None:
        """The layers' outputs side by side, or None where separate calls are faster."""
        plan = plan_for(self._table.parts, x.dtype, Weights.TABLE)
        rows = x.numel() // x.shape[-1]
        if plan.postpones(rows):
            return None
        # Many rows go in parts, which is faster than separate products and a copy that joins them.
        firsts = range(0, rows, MOST_PIPELINED_ROWS)
        launches = [plan.for_rows(min(rows - first, MOST_PIPELINED_ROWS)) for first in firsts]
        if not launches or None in launches:
            return None
        if self._order is not None:
            x = gather_for(x.shape[-1], x.dtype, x.device)(x, self._order)
        x, out = readable(x), x.new_empty((*x.shape[:-1], plan.width))
        for first, launch in zip(firsts, filter(None, launches)):
            own_x, own_out = (each.view(rows, -1)[first:] for each in (x, out)) if first else (x, out)
            plan.run(launch, own_x, own_out, self._table.arguments(launch.tile))
        return out


def _shared_order(weights: Sequence[PackedWeight]) -> Tensor | None:
    """Act-order follows from the statistics of the input, so layers that take the same one usually agree on it."""
    orders = [weight.input_order for weight in weights if isinstance(weight.layout, SortedGptqLayout)]
    if len(orders) < len(weights):
        return None
    first, *others = (order.cpu() for order in orders if order is not None)
    if not all(torch.equal(first, other) for other in others):
        raise NotGroupable("the weights take their inputs in different orders")
    return orders[0]
