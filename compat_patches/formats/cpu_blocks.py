"""4-bit codes as torch's int4 operator for the CPU reads them. Scales and zero points stay in their own format.

    qweight      uint8 [N / block, K, block / 2]
    input_order  int32 [K], as in sorted_gptq.py. Only with act-order

A block is as many outputs as four of the CPU's vectors hold floats, so this form does not travel between machines.

    bit     7               3       0
           +---------------+---------+
    output | j + block / 2 |    j    |    in byte j of a block
           +---------------+---------+
"""

from __future__ import annotations

import functools
from typing import ClassVar

import torch
from torch import Tensor

from .awq import AwqLayout
from .float_zeros import FloatZerosLayout
from .gptq import GptqLayout
from .layout import Layout, TensorSpec
from .sorted_gptq import SortedGptqLayout
from .weight import PackedWeight

_BLOCKS = {"AVX512": 64, "AVX2": 32}
_WEIGHTS_PER_STEP = 1 << 19  # so that the temporaries stay in the cache


@functools.cache
def outputs_per_block() -> int:
    """On this CPU. 0 where its form is not known."""
    return _BLOCKS.get(torch.backends.cpu.get_cpu_capability(), 0)


class CpuBlocks(Layout):
    """Mixed into the format that it reorders."""

    def tensor_specs(self) -> dict[str, TensorSpec]:
        (k, n), block = self.shape, outputs_per_block()
        return {
            **self.original().tensor_specs(),
            "qweight": TensorSpec((n // block, k, block // 2), (torch.uint8,)),
            "g_idx": TensorSpec((k,), (torch.int32,), optional=True),
        }

    def size_multiples(self) -> tuple[int, int]:
        return 32, outputs_per_block()

    def unpack_codes(self, qweight: Tensor, start: int, stop: int) -> Tensor:
        pairs = qweight[:, start:stop].transpose(0, 1).contiguous()
        return torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)

    def pack_codes(self, codes: Tensor) -> Tensor:
        low, high = codes.to(torch.uint8).reshape(len(codes), -1, 2, outputs_per_block() // 2).unbind(2)
        return torch.add(low, high, alpha=16).transpose(0, 1).contiguous()

    # The original format's shortcuts do not apply to these bytes.
    masked_codes, scale_inputs, arrange_sums = Layout.masked_codes, Layout.scale_inputs, Layout.arrange_sums


class CpuAwqLayout(CpuBlocks, AwqLayout):
    name, reorders = "cpu-awq", AwqLayout
    tensor_names: ClassVar = {**AwqLayout.tensor_names, "g_idx": "input_order"}


class CpuGptqLayout(CpuBlocks, GptqLayout):
    name, reorders = "cpu-gptq", GptqLayout
    tensor_names: ClassVar = SortedGptqLayout.tensor_names


class CpuFloatZerosLayout(CpuBlocks, FloatZerosLayout):
    name, reorders = "cpu-float-zeros", FloatZerosLayout
    tensor_names: ClassVar = {**FloatZerosLayout.tensor_names, "g_idx": "input_order"}


CPU_LAYOUTS: dict[type[Layout], type[Layout]] = {
    each.reorders: each for each in (CpuAwqLayout, CpuGptqLayout, CpuFloatZerosLayout)
}


def to_blocks(weight: PackedWeight) -> PackedWeight:
    """For a weight without act-order, or one whose rows are sorted."""
    original = weight.layout.original()
    return _recoded(weight, CPU_LAYOUTS[type(original)](*original.arguments()), axis=1)


def from_blocks(weight: PackedWeight) -> PackedWeight:
    """The inverse of `to_blocks`, but for a `g_idx` that said nothing."""
    original = weight.layout.original()
    return _recoded(weight, original if weight.input_order is None else SortedGptqLayout(*original.arguments()), axis=0)


def _recoded(weight: PackedWeight, layout: Layout, axis: int) -> PackedWeight:
    """`axis` is the one of the new `qweight` that runs along the inputs."""
    (k, n), spec = layout.shape, layout.tensor_specs()["qweight"]
    qweight = weight.qweight.new_empty(spec.shape, dtype=spec.dtypes[0])
    step = max(32, _WEIGHTS_PER_STEP // n // 32 * 32) if qweight.is_cpu else k
    for start, part in zip(range(0, k, step), qweight.split(step * spec.shape[axis] // k, axis)):
        part.copy_(layout.pack_codes(weight.layout.unpack_codes(weight.qweight, start, min(start + step, k))))
    return weight._replace(layout=layout, qweight=qweight, g_idx=weight.input_order)
