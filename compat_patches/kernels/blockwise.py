"""Products in plain torch that go through a weight in blocks, each small enough for a CPU's cache.

For a few rows of an affine format, the codes are multiplied as they are, and only each group's sums are scaled:

    out[M, N] = sum over groups g of (x[:, g] @ code[g, :] - sum(x[:, g]) * zero[g]) * scale[g] + bias[N]

Otherwise each block is dequantized and multiplied.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..formats import INPUTS, AffineLayout, PackedWeight, RowLayout
from ..formats.layout import Tensors

_WEIGHTS_PER_BLOCK = 1 << 20
_INPUTS_PER_ROW = 8  # that a group needs, or its sums would take more time and memory than its codes


def multiply_in_blocks(x: Tensor, weight: PackedWeight) -> Tensor:
    """x @ weight + bias. Many CPUs lack half-precision arithmetic, so it computes in float32 at least."""
    weight.check_input(x)
    layout, (k, n) = weight.layout, weight.layout.shape
    rows = x.detach().reshape(-1, k).to(torch.promote_types(x.dtype, torch.float32))
    if weight.input_order is not None:
        rows = rows.index_select(1, weight.input_order)
    out = rows.new_zeros((*x.shape[:-1], n))
    if len(rows):
        group_size = min(layout.group_size, k)
        has_runs = layout.grouped_axis == INPUTS and not k % group_size and not weight.is_act_order()
        by_groups = has_runs and not group_size % 32 and len(rows) * _INPUTS_PER_ROW <= group_size
        if by_groups and isinstance(layout, AffineLayout):
            _add_group_sums(out.view(-1, n), rows, layout, weight.tensors)
        elif isinstance(layout, AffineLayout):
            _add_block_products(out.view(-1, n), rows, layout, weight.tensors)
        else:
            assert isinstance(layout, RowLayout)
            _add_row_products(out.view(-1, n), rows, layout, weight.tensors)
    return (out if weight.bias is None else out.add_(weight.bias.detach())).to(x.dtype)


# These write in place, which also keeps autocast from changing the dtype.


def _add_group_sums(out: Tensor, rows: Tensor, layout: AffineLayout, tensors: Tensors) -> None:
    (k, n), groups = layout.shape, layout.groups
    group_size = k // groups
    if group_size * n <= _WEIGHTS_PER_BLOCK:  # a block is some whole groups, or else an even share of one
        step = _WEIGHTS_PER_BLOCK // (group_size * n) * group_size
    else:
        step = math.gcd(group_size, max(32, 1 << (_WEIGHTS_PER_BLOCK // n).bit_length() >> 1))
    run = min(step, group_size)
    runs = layout.scale_inputs(rows).reshape(len(rows), -1, run).transpose(0, 1)
    sums, floats = rows.new_zeros(groups, len(rows), n), rows.new_empty(min(step, k), n)
    for start in range(0, k, step):
        stop = min(start + step, k)
        codes = floats[: stop - start].copy_(layout.masked_codes(tensors["qweight"], start, stop)).view(-1, run, n)
        sums.narrow(0, start // group_size, len(codes)).baddbmm_(runs[start // run : stop // run], codes)
    totals = rows.reshape(len(rows), groups, -1).sum(-1).T[:, :, None]
    zeros, scales = (
        each.detach().to(rows.dtype)[:, None] for each in (layout.unpack_zeros(tensors["zeros"]), tensors["scales"])
    )
    torch.sum(layout.arrange_sums(sums).addcmul_(totals, zeros, value=-1).mul_(scales), 0, out=out)


def _add_row_products(out: Tensor, rows: Tensor, layout: RowLayout, tensors: Tensors) -> None:
    """Each block passes over all the input, so many rows take longer blocks."""
    most_weights = max(_WEIGHTS_PER_BLOCK // 2, min(len(rows), 256) * layout.in_features)
    for outputs, block in layout.dense_rows(tensors, rows.dtype, most_weights):
        out[:, outputs].addmm_(rows, block.T)


def _add_block_products(out: Tensor, rows: Tensor, layout: AffineLayout, tensors: Tensors) -> None:
    """Each block passes over all of `out`, so many rows take longer blocks."""
    most_weights = max(_WEIGHTS_PER_BLOCK, min(len(rows), 256) * layout.out_features)
    for inputs, block in layout.dense_blocks(tensors, rows.dtype, most_weights):
        out.addmm_(rows[:, inputs], block)
