"""bitsandbytes' formats. At 4 bits a code indexes a table, and blocks run over the matrix flattened by rows.

    codes   N * K / 2 bytes, as one column of any dtype
    absmax  float32 [N * K / group_size], the blocks' scales

    bit     7         3         0
           +---------+---------+
    weight |   2 j   | 2 j + 1 |    in byte j
           +---------+---------+

With double quantization, `absmax` is uint8, and block b has the scale

    nested_table[absmax[b]] * nested_absmax[b // nested_size] + nested_offset
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .bit_fields import ceil_div
from .eight_bit import Int8Layout
from .layout import Cut, Layout, Tensors, TensorSpec
from .minifloats import look_up_nibbles
from .rows import RowLayout

# Quantiles of the normal distribution, as the QLoRA paper lists them.
NF4_VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
# These are not E2M1's.
FP4_VALUES = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))

_STORAGE_DTYPES = (torch.uint8, torch.int8, torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class BnbLayout(RowLayout):
    """`group_size` is the block size."""

    name, supported_bits = "bitsandbytes", (4,)

    is_nf4: int  # else FP4
    nested_size: int = 0  # blocks that share a second-level scale. 0 without double quantization
    storage_bytes: int = 1  # of the dtype under which the codes are held

    @property
    def table(self) -> tuple[float, ...]:
        return NF4_VALUES if self.is_nf4 else FP4_VALUES

    @property
    def run(self) -> int:
        return math.gcd(self.group_size, self.in_features)

    def size_multiples(self) -> tuple[int, int]:
        return 2 * self.storage_bytes, 1

    def tensor_specs(self) -> dict[str, TensorSpec]:
        weights, single = math.prod(self.shape), (torch.float32,)
        blocks = ceil_div(weights, self.group_size)
        dtypes = tuple(dtype for dtype in _STORAGE_DTYPES if dtype.itemsize == self.storage_bytes)
        codes = TensorSpec((weights // 2 // self.storage_bytes, 1), dtypes, any_rank=True)
        if not self.nested_size:
            return {"codes": codes, "absmax": TensorSpec((blocks,), single)}
        return {
            "codes": codes,
            "absmax": TensorSpec((blocks,), (torch.uint8,)),
            "nested_table": TensorSpec((256,), single),
            "nested_absmax": TensorSpec((ceil_div(blocks, self.nested_size),), single),
            "nested_offset": TensorSpec((), single, any_rank=True),
        }

    def values(self, tensors: Tensors, rows: slice, dtype: torch.dtype) -> Tensor:
        pairs = tensors["codes"].detach().reshape(-1).view(torch.uint8).view(self.out_features, -1)
        return look_up_nibbles(pairs[rows], self.table, True, dtype)

    def scales(self, tensors: Tensors, rows: slice, dtype: torch.dtype) -> Tensor:
        absmax, k = tensors["absmax"], self.in_features
        block = torch.arange(rows.start * k, rows.stop * k, self.run, device=absmax.device) // self.group_size
        if self.nested_size:
            table, second, offset = (tensors[f"nested_{name}"].to(dtype) for name in ("table", "absmax", "offset"))
            scales = table[absmax[block].long()] * second[block // self.nested_size] + offset.reshape(())
        else:
            scales = absmax[block].to(dtype)
        return scales.view(-1, k // self.run)

    def prepare_slice(
        self, tensors: Tensors, axis: int, start: int, stop: int
    ) -> tuple[Layout, Tensors, dict[str, Cut]]:
        raise ValueError("bitsandbytes' blocks run over the flattened matrix")


class BnbInt8Layout(Int8Layout):
    """LLM.int8(), with `block_rows=1` and one group. Its scales, `SCB`, are each row's largest magnitude."""

    name, divisor = "bitsandbytes-int8", 127
