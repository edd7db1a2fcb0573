"""Products in float32, by torch's 4-bit embedding bag. That sums chosen rows of a table, each times a factor.

For a few tokens, a bag is one group of inputs, and the factors are the input itself:

    out[M, N] = sum over groups g of bag(x[:, g])[N] * scale[g] + sum(x[:, g]) * offset[g] + bias[N]

For more, bags of one row unpack a block of the weight, which is then scaled and multiplied.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...formats import PackedWeight
from ..reference import ReferenceKernel
from .groups import group_size, rows_of, scales_and_offsets

_MOST_ROWS = 6  # each passes over all the codes. Beyond this, unpacking them once is faster
_WEIGHTS_PER_BLOCK = 1 << 19


class BagKernel(ReferenceKernel):
    def matmul(self, x: Tensor, weight: PackedWeight, keep_scratch: bool = True) -> Tensor:
        weight.check_input(x)
        rows = rows_of(x, weight.input_order).float()
        out = rows.new_empty((*x.shape[:-1], weight.layout.out_features))
        if len(rows):
            (_sum_bags if len(rows) <= _MOST_ROWS else _multiply_blocks)(out.view(len(rows), -1), rows, weight)
        return (out if weight.bias is None else out.add_(weight.bias.detach())).to(x.dtype)


# Both write in place, which also keeps autocast from changing the dtype.


def _sum_bags(out: Tensor, rows: Tensor, weight: PackedWeight) -> None:
    (m, k), size, (scales, offsets) = rows.shape, group_size(weight.layout), scales_and_offsets(weight)
    places = torch.arange(m * k, dtype=torch.int32, device="cpu")
    sums = _bags(weight.codes, places if m == 1 else places % k, places[::size].contiguous(), rows.view(-1))
    torch.sum(sums.view(m, k // size, -1).mul_(scales), 1, out=out)
    out.addmm_(rows.view(m, -1, size).sum(-1), offsets)


def _multiply_blocks(out: Tensor, rows: Tensor, weight: PackedWeight) -> None:
    """Each block passes over all of `out`, so many rows take longer blocks."""
    (k, n), size, (scales, offsets) = weight.layout.shape, group_size(weight.layout), scales_and_offsets(weight)
    step = max(1, max(_WEIGHTS_PER_BLOCK // n, min(len(rows), 256)) // size) * size
    places = torch.arange(k, dtype=torch.int32, device="cpu")
    torch.mm(rows.view(len(rows), -1, size).sum(-1), offsets, out=out)
    for chosen, inputs, own in zip(places.split(step), rows.split(step, 1), scales[:, None].split(step // size)):
        block = _bags(weight.codes, chosen, places[: len(chosen)], None)
        block.view(-1, size, n).mul_(own)
        out.addmm_(inputs, block)


def _bags(table: Tensor, rows: Tensor, starts: Tensor, factors: Tensor | None) -> Tensor:
    operator = torch.ops.quantized.embedding_bag_4bit_rowwise_offsets
    return operator(table, rows, starts, per_sample_weights=factors)  # type: ignore[no-any-return]
