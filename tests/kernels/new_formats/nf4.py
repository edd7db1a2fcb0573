"""Codes that index a table, with the high nibble first, and scales that are themselves quantized: six operands."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from compat_patches.formats.layout import Layout, TensorSpec
from compat_patches.kernels.triton.formats.scales import runs_from
from compat_patches.kernels.triton.formats.tiling import Tiling
from compat_patches.kernels.triton.formats.words.along_k import pairs_in_rows
from compat_patches.kernels.triton.language.half2 import from_floats


@dataclass(frozen=True)
class Nf4Layout(Layout):
    name, supported_bits = "test-nf4", (4,)

    def size_multiples(self):
        return self.group_size, 1

    def tensor_specs(self):
        blocks, byte, single = self.groups * self.out_features, (torch.uint8,), (torch.float32,)
        return {
            "codes": TensorSpec((blocks * self.group_size // 2, 1), byte),
            "table": TensorSpec((16,), single),
            "absmax": TensorSpec((blocks,), byte),
            "nested_table": TensorSpec((256,), single),
            "nested_absmax": TensorSpec((-(-blocks // 256),), single),
            "offset": TensorSpec((), single),
        }

    def dequantize(self, tensors, dtype):
        codes, table, absmax, nested_table, nested_absmax, offset = tensors.values()
        scales = nested_table[absmax.long()].double() * nested_absmax.repeat_interleave(256)[: len(absmax)] + offset
        values = table[torch.cat([codes >> 4, codes & 15], 1).long()].view(-1, self.group_size)
        return (values * scales[:, None]).view(self.shape[::-1]).T.to(dtype)


@triton.jit
def unpack(
    codes, table, absmax, nested_table, nested_absmax, offset, tile, start, N, K, groups, period, META: tl.constexpr
):
    pairs, unit = pairs_in_rows(codes, tile, start, N, K, META)
    low, high = pairs & 15, (pairs >> 16 & 255) // (unit >> 16) & 15
    values = tl.reshape(tl.join(tl.load(table + high), tl.load(table + low)), (META.value.BLOCK_N, META.value.BLOCK_K))
    run, live = runs_from(start, K, META)
    column = tile * META.value.BLOCK_N + tl.arange(0, META.value.BLOCK_N)[:, None]
    block = tl.where((column < N) & live[None, :], column * groups + run[None, :] // META.value.GROUP_SIZE, 0)
    scale = tl.load(nested_table + tl.load(absmax + block).to(tl.int32)) * tl.load(nested_absmax + block // 256)
    return from_floats(values.to(META.value.DTYPE), META.value.BLOCK_K // 2), scale + tl.load(offset)


class Nf4Tiling(Tiling):
    unpack = unpack

    @classmethod
    def examples(cls):
        return [(Nf4Layout(4, 4096, 4096, 64), False)]

    def sample(self, name, shape, dtype, trial):
        return trial.normal(*shape, dtype=dtype) if "table" in name else super().sample(name, shape, dtype, trial)
