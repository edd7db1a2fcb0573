"""The CPU back end: torch's own int4 operator, for a weight that is held in that operator's form.

    out[M, N] = x[M, K] @ ((code - 8) * scale + offset)[K, N] + bias[N],    where offset = (8 - zero) * scale

The operator is fast in bfloat16 alone. It sums in float32, but x, the scales, the offsets and the result are rounded.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ..formats import GptqLayout, Layout, PackedWeight
from ..formats.cpu_blocks import CPU_LAYOUTS, CpuBlocks, outputs_per_block, to_blocks
from .interface import CachedLaunch, LinearKernel, WeightSpec
from .reference import ReferenceKernel

_SMALLEST_GROUP, _LARGEST_GROUP = 32, 256  # the operator takes these, and the powers of two between them
_MOST_ROWS = 128  # it unpacks the weight again for every four. Beyond this, expanding it is as fast
_LARGEST_EXACT = 1 << 16  # weights. Such a layer takes next to no time either way, so it is spared the rounding


def obstacle(spec: WeightSpec, dtype: torch.dtype, preference: str) -> str | None:
    """Empty for a weight in another form, which is no news."""
    if not isinstance(spec.layout, CpuBlocks) or spec.device.type != "cpu" or preference == "torch":
        return ""
    return "torch's int4 operator would round a float64 input" if dtype is torch.float64 else None


def linear_kernel(spec: WeightSpec, dtype: torch.dtype) -> LinearKernel:
    return Int4Kernel(dtype)


def suits(layout: Layout) -> bool:
    """Whether a weight of this layout should take the operator's form."""
    if type(layout) not in CPU_LAYOUTS or layout.bits != 4 or math.prod(layout.shape) <= _LARGEST_EXACT:
        return False
    return has_operator() and not layout.out_features % outputs_per_block() and _group_size(layout) >= _SMALLEST_GROUP


@functools.cache
def has_operator() -> bool:
    """It is private to torch, and so is its form. So this tries it on a product that bfloat16 holds exactly."""
    if not outputs_per_block():
        return False
    layout = GptqLayout(4, 64, 128, 32, 0)
    codes = (torch.arange(64 * 128, device="cpu") ** 2 // 7 % 251 % 16).view(layout.shape)
    zeros, x = layout.pack_zeros(codes[:2]), torch.eye(64, dtype=torch.float32, device="cpu")
    weight = PackedWeight(layout, layout.pack_codes(codes), 2.0 ** codes[2:4], zeros)
    try:
        return torch.equal(Int4Kernel(x.dtype).matmul(x, to_blocks(weight)), weight.dequantize(x.dtype))
    except (AttributeError, RuntimeError, TypeError):
        return False


class Int4Kernel(ReferenceKernel):
    def matmul(self, x: Tensor, weight: PackedWeight, keep_scratch: bool = True) -> Tensor:
        weight.check_input(x)
        if not _takes(x):
            return super().matmul(x, weight)
        return _product_by(weight)(x, weight.qweight, weight.input_order, weight.bias)

    def cached_launch(self, like: Tensor, weight: PackedWeight) -> CachedLaunch | None:
        """Keeps the table of scales and offsets, which takes about as long to make as one row's product."""
        if not _takes(like):
            return None
        product = _product_by(weight)
        operands = [_weakly(tensor) for tensor in (weight.qweight, weight.input_order, weight.bias)]
        sources = [weakref.ref(tensor) for tensor in (weight.scales, weight.zeros) if not tensor.is_inference()]

        def versions() -> list[int | None]:
            return [getattr(source(), "_version", None) for source in sources]

        known = versions()
        return lambda x: product(x, *[operand() for operand in operands]) if x.is_cpu and versions() == known else None


def _takes(x: Tensor) -> bool:
    """Training gets the exact product."""
    return 0 < x.shape[:-1].numel() <= _MOST_ROWS and not x.requires_grad


def _product_by(weight: PackedWeight) -> Callable[..., Tensor]:
    """The function holds none of the weight's own tensors, and takes (x, qweight, input_order, bias)."""
    (k, n), group_size, table = weight.layout.shape, _group_size(weight.layout), _scales_and_offsets(weight)

    def product(x: Tensor, qweight: Tensor, order: Tensor | None, bias: Tensor | None) -> Tensor:
        rows = x.reshape(-1, k).bfloat16()
        rows = rows.contiguous() if order is None else rows.index_select(1, order)
        out = _operator(rows, qweight.contiguous(), group_size, table).to(x.dtype)
        return (out if bias is None else out.add_(bias.detach())).view(*x.shape[:-1], n)

    return product


def _operator(rows: Tensor, qweight: Tensor, group_size: int, table: Tensor) -> Tensor:
    k = rows.shape[1]
    if hasattr(torch, "_weight_int4pack_mm_for_cpu"):  # from torch 2.6
        return torch._weight_int4pack_mm_for_cpu(rows, qweight.view(-1, k // 2), group_size, table)
    # The same bytes, under the shape that the GPU's form has.
    return torch._weight_int4pack_mm(rows, qweight.view(torch.int32).view(-1, k // 32, 32, 1), group_size, table)


def _group_size(layout: Layout) -> int:
    """A larger group, or one of another size, is passed as several with the same scale."""
    return math.gcd(layout.group_size, layout.in_features, _LARGEST_GROUP)


def _scales_and_offsets(weight: PackedWeight) -> Tensor:
    """[K / group size, N, 2]."""
    layout, scales = weight.layout, weight.scales.detach().bfloat16()
    offsets = (8 - layout.unpack_zeros(weight.zeros.detach()).float()).mul_(scales).bfloat16()
    groups = layout.plain_group_index(weight.device)[:: _group_size(layout)]
    return torch.stack([scales, offsets], -1).index_select(0, groups)


def _weakly(tensor: Tensor | None) -> Callable[[], Tensor | None]:
    return (lambda: None) if tensor is None else weakref.ref(tensor)
