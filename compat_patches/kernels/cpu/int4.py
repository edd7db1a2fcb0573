"""Products in bfloat16. A few rows go to torch's int4 operator:

    out[M, N] = x[M, K] @ ((code - 8) * scale + offset)[K, N] + bias[N]

It sums in float32, but rounds the scales, the offsets and the result. For more rows, blocks of outputs are dequantized
and multiplied. Each output is then one sum, and is rounded once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ...formats import PackedWeight
from ...torch_internals import cpu_multiplies_bfloat16, int4_product
from ..interface import CachedLaunch
from ..reference import ReferenceKernel
from .groups import group_size, rows_of, scales_and_offsets

_MOST_ROWS = 48  # the operator unpacks the weight again for every four. Beyond this, dequantizing it is faster
_MOST_ROWS_WITHOUT_BFLOAT16 = 128  # the same, on a CPU that has to multiply in float32
_WEIGHTS_PER_BLOCK = 1 << 20
_WEIGHTS_IN_CACHE = 1 << 17


class Int4Kernel(ReferenceKernel):
    def matmul(self, x: Tensor, weight: PackedWeight, keep_scratch: bool = True) -> Tensor:
        weight.check_input(x)
        if not x.numel():
            return super().matmul(x, weight)
        if _suits_the_operator(x):
            return _product_by(weight)(x, weight.codes, weight.input_order, weight.bias)
        return _multiply_blocks(x, weight)

    def cached_launch(self, like: Tensor, weight: PackedWeight) -> CachedLaunch | None:
        """Keeps the table of scales and offsets, which takes about as long to make as one row's product.

        Comparing the scales and zero points with copies is far quicker, and notices any kind of write.
        """
        sources = [weight.tensors["scales"], weight.tensors["zeros"]]
        if not _suits_the_operator(like) or not all(map(_fills_words, sources)):
            return None
        product = _product_by(weight)
        operands = [_weakly(tensor) for tensor in (weight.codes, weight.input_order, weight.bias)]
        copies = [(_weakly(source), source.detach().view(-1).view(torch.int64).clone()) for source in sources]

        def matmul(x: Tensor) -> Tensor | None:
            if not x.is_cpu or not all(_has_bytes(source(), copy) for source, copy in copies):
                return None
            return product(x, *[operand() for operand in operands])

        return matmul


def _suits_the_operator(x: Tensor) -> bool:
    """Training gets the product that rounds least."""
    most = _MOST_ROWS if cpu_multiplies_bfloat16() else _MOST_ROWS_WITHOUT_BFLOAT16
    return 0 < x.shape[:-1].numel() <= most and not x.requires_grad


def _product_by(weight: PackedWeight) -> Callable[..., Tensor]:
    """The function holds none of the weight's own tensors, and takes (x, qweight, input_order, bias)."""
    size, table = group_size(weight.layout), torch.stack([each.bfloat16() for each in scales_and_offsets(weight)], -1)

    def product(x: Tensor, qweight: Tensor, order: Tensor | None, bias: Tensor | None) -> Tensor:
        out = int4_product(rows_of(x, order), qweight.contiguous(), size, table)
        return (out if bias is None else out.add_(bias.detach())).view(*x.shape[:-1], -1)

    return product


def _multiply_blocks(x: Tensor, weight: PackedWeight) -> Tensor:
    """A run of blocks makes one matrix: first the low halves of their bytes, and then the high halves."""
    (k, n), (blocks, _, half) = weight.layout.shape, weight.codes.shape
    rows = rows_of(x, weight.input_order).to(torch.bfloat16 if cpu_multiplies_bfloat16() else torch.float32)
    step = min(blocks, max(_WEIGHTS_PER_BLOCK // k, min(2 * len(rows), 1024)) // (2 * half) or 1)
    scales, offsets = (each.view(-1, blocks, 2, half).split(step, 1) for each in scales_and_offsets(weight, centre=0))
    scratch, out = rows.new_empty(k * step * 2 * half), x.new_empty((*x.shape[:-1], n))
    for words, sums, *own in zip(
        weight.codes.split(step), out.view(-1, blocks, 2, half).split(step, 1), scales, offsets
    ):
        dense = scratch[: 2 * words.numel()].view(k, -1)
        _dequantize(words, *(each.transpose(1, 2).reshape(len(each), 1, -1) for each in own), out=dense)
        product = torch.mm(rows, dense, out=rows.new_empty(len(rows), dense.shape[1]))  # `out=` keeps autocast away
        sums.copy_(product.view(len(rows), 2, -1, half).transpose(1, 2))
    return out if weight.bias is None else out.add_(weight.bias.detach())


def _dequantize(words: Tensor, scales: Tensor, offsets: Tensor, *, out: Tensor) -> None:
    """By way of float32, in which torch is faster, a few groups at a time."""
    (k, width), groups = out.shape, len(scales)
    pairs, codes = words.transpose(0, 1).reshape(k, -1), words.new_empty(k, 2, width // 2)
    torch.bitwise_and(pairs, 15, out=codes[:, 0])
    torch.bitwise_right_shift(pairs, 4, out=codes[:, 1])
    step = max(1, _WEIGHTS_IN_CACHE * torch.get_num_threads() * groups // out.numel())
    scratch = scales.new_empty(min(step, groups), k // groups, width)
    runs = (each.view(groups, -1, width).split(step) for each in (codes, scales, offsets, out))
    for own, scale, offset, dense in zip(*runs):
        floats = scratch[: len(own)].copy_(own)
        dense.copy_(torch.addcmul(offset, floats, scale, out=floats))


def _fills_words(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.nbytes % 8 or tensor.storage_offset() * tensor.element_size() % 8)


def _has_bytes(tensor: Tensor | None, copy: Tensor) -> bool:
    return tensor is not None and torch.equal(tensor.detach().view(-1).view(torch.int64), copy)


def _weakly(tensor: Tensor | None) -> Callable[[], Tensor | None]:
    return (lambda: None) if tensor is None else weakref.ref(tensor)
