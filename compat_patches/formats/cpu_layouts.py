"""4-bit codes as two of torch's operators for the CPU read them. Scales and zero points stay in their own format.

`CpuBlocks` is for the int4 product. A block is as many outputs as four of the CPU's vectors hold floats.

    qweight  uint8 [N / block, K, block / 2]

    bit     7               3       0
           +---------------+---------+
    output | j + block / 2 |    j    |    in byte j of a block
           +---------------+---------+

`CpuRows` is for the 4-bit embedding bag. Each input has a row, which ends with a float16 scale of 1 and offset of -8.

    qweight  uint8 [K, N / 2 + 4]

    bit     7         3      0
           +---------+--------+
    output | 2 j + 1 |  2 j   |    in byte j of a row
           +---------+--------+
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from .affine import AffineLayout
from .awq import AwqLayout
from .float_zeros import FloatZerosLayout
from .gptq import GptqLayout
from .layout import TensorSpec
from .reordered import ReorderedLayout
from .sorted_gptq import take_rows

_BLOCKS = {"AVX512": 64, "AVX2": 32}
_WEIGHTS_PER_STEP = 1 << 19  # so that the temporaries stay in the cache
_ONE_AND_MINUS_EIGHT = (0x00, 0x3C, 0x00, 0xC8)


@functools.cache
def outputs_per_block() -> int:
    """On this CPU. 0 where its form is not known."""
    return _BLOCKS.get(torch.backends.cpu.get_cpu_capability(), 0)


class CpuLayout(ReorderedLayout):
    input_dim: ClassVar[int]  # of `qweight`

    @abstractmethod
    def codes_shape(self) -> tuple[int, ...]: ...

    def tensor_specs(self) -> dict[str, TensorSpec]:
        return {**super().tensor_specs(), "qweight": TensorSpec(self.codes_shape(), (torch.uint8,))}

    def reorder(self, qweight: Tensor, order: Tensor | None) -> Tensor:
        qweight = qweight if order is None else take_rows(qweight, self.bits, order)
        return _recoded(qweight, self.original(), self, self.input_dim)

    def restore(self, qweight: Tensor, order: Tensor | None) -> Tensor:
        qweight = _recoded(qweight, self, self.original(), 0)
        return qweight if order is None else take_rows(qweight, self.bits, order.argsort())

    # The original format's shortcuts do not apply to these bytes.
    masked_codes, scale_inputs = AffineLayout.masked_codes, AffineLayout.scale_inputs
    arrange_sums = AffineLayout.arrange_sums


class CpuBlocks(CpuLayout):
    input_dim = 1

    def codes_shape(self) -> tuple[int, ...]:
        return self.out_features // outputs_per_block(), self.in_features, outputs_per_block() // 2

    def size_multiples(self) -> tuple[int, int]:
        return 32, outputs_per_block()

    def unpack_codes(self, qweight: Tensor, start: int, stop: int) -> Tensor:
        pairs = qweight[:, start:stop].transpose(0, 1).contiguous()
        return torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)

    def pack_codes(self, codes: Tensor) -> Tensor:
        low, high = codes.to(torch.uint8).reshape(len(codes), -1, 2, outputs_per_block() // 2).unbind(2)
        return torch.add(low, high, alpha=16).transpose(0, 1).contiguous()


class CpuRows(CpuLayout):
    input_dim = 0

    def codes_shape(self) -> tuple[int, ...]:
        return self.in_features, self.out_features // 2 + 4

    def size_multiples(self) -> tuple[int, int]:
        return 32, 8

    def unpack_codes(self, qweight: Tensor, start: int, stop: int) -> Tensor:
        pairs = qweight[start:stop, :-4].short()
        return torch.bitwise_and(pairs | pairs << 4, 0x0F0F).view(torch.uint8)

    def pack_codes(self, codes: Tensor) -> Tensor:
        pairs = codes.to(torch.uint8).contiguous().view(torch.int16)
        rows = (pairs | pairs >> 4).to(torch.uint8)
        return torch.cat([rows, rows.new_tensor(_ONE_AND_MINUS_EIGHT).expand(len(rows), 4)], 1)


def _mixed(kind: type[CpuLayout], original: type[AffineLayout]) -> type[CpuLayout]:
    name = f"{original.name}-{kind.__name__}"
    return type(name, (kind, original), {"name": name, "reorders": original, "__module__": __name__})


CPU_LAYOUTS: dict[tuple[type, type], type[CpuLayout]] = {
    (kind, original): _mixed(kind, original)
    for kind in (CpuBlocks, CpuRows)
    for original in (AwqLayout, GptqLayout, FloatZerosLayout)
}


def _recoded(qweight: Tensor, source: AffineLayout, target: AffineLayout, dim: int) -> Tensor:
    """`dim` is the one of the result that runs along the inputs."""
    (k, n), spec = target.shape, target.tensor_specs()["qweight"]
    recoded = qweight.new_empty(spec.shape, dtype=spec.dtypes[0])
    step = max(32, _WEIGHTS_PER_STEP // n // 32 * 32)
    for start, part in zip(range(0, k, step), recoded.split(step * spec.shape[dim] // k, dim)):
        part.copy_(target.pack_codes(source.unpack_codes(qweight, start, min(start + step, k))))
    return recoded
