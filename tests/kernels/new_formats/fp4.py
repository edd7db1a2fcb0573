"""4-bit float codes, stored row by row. NVFP4 has e4m3 scales and a second-level one, and MXFP4 has e8m0 scales."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from compat_patches.formats.layout import Layout, TensorSpec
from compat_patches.kernels.triton.formats.scales import runs_from
from compat_patches.kernels.triton.formats.tiling import GluonDecoding, GluonWords, Tiling
from compat_patches.kernels.triton.formats.words.along_k import pairs_in_rows, spread_nibbles, unit_along_k
from compat_patches.kernels.triton.language.gluon import gl, gluon_jit
from compat_patches.kernels.triton.language.half2 import from_float16, multiply

from .block_fp8 import in_both_halves

E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


@dataclass(frozen=True)
class Mxfp4Layout(Layout):
    name, supported_bits = "test-mxfp4", (4,)

    def size_multiples(self):
        return 32, 1

    def tensor_specs(self):
        k, n = self.shape
        return {
            "codes": TensorSpec((n, k // 2), (torch.uint8,)),
            "scales": TensorSpec((n, self.groups), (torch.uint8,)),
        }

    def decoded_scales(self, tensors):
        return 2 ** (tensors["scales"].double() - 127)

    def dequantize(self, tensors, dtype):
        codes = torch.stack([tensors["codes"] & 15, tensors["codes"] >> 4], -1).flatten(1).long()
        scales = self.decoded_scales(tensors).repeat_interleave(self.group_size, 1)
        return (scales.new_tensor(E2M1)[codes] * scales).T.to(dtype)


@dataclass(frozen=True)
class Nvfp4Layout(Mxfp4Layout):
    name = "test-nvfp4"

    def tensor_specs(self):
        specs = super().tensor_specs()
        scales = specs["scales"]._replace(dtypes=(torch.float8_e4m3fn,))
        return {**specs, "scales": scales, "second_level": TensorSpec((), (torch.float32,))}

    def decoded_scales(self, tensors):
        return tensors["scales"].double() * tensors["second_level"]


@triton.jit
def e2m1_pairs(codes, unit):
    codes = codes & 15 | ((codes >> 16 & 255) // (unit >> 16) & 15) << 16
    tiny = (codes & 0x00080008) << 12 | (codes & 0x00070007) << 9
    factor = tiny * 0 + 0x74007400  # 2**14
    return multiply(tiny, factor, factor, tl.float16)


@triton.jit
def e4m3(byte):
    return (byte << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def e8m0(byte):
    return (byte << 23).to(tl.float32, bitcast=True)


@triton.jit
def unpack(codes, scales, w2, w3, w4, w5, tile, start, N, K, groups, period, META: tl.constexpr):
    pairs, unit = pairs_in_rows(codes, tile, start, N, K, META)
    run, live = runs_from(start, K, META)
    column = tile * META.value.BLOCK_N + tl.arange(0, META.value.BLOCK_N)[:, None]
    place = column * groups + run[None, :] // META.value.GROUP_SIZE
    byte = tl.load(scales + place, mask=(column < N) & live[None, :], other=0).to(tl.int32)
    return e2m1_pairs(pairs, unit), META.value.decode_scale(byte)


@triton.jit
def column_scales(codes, scales, second_level, w3, w4, w5, column, live, META: tl.constexpr):
    return tl.load(second_level + column * 0)


@gluon_jit
def read_pairs(block, START: gl.constexpr, INPUTS: gl.constexpr, SIDE: gl.constexpr, META: gl.constexpr):
    return spread_nibbles(block.slice(SIDE * 64, 64).slice(START // 8, INPUTS // 8, dim=1).permute((1, 0)), META)


@gluon_jit
def side_words(weight, column, N, K, META: gl.constexpr):
    return ((weight[1].to(gl.pointer_type(gl.int32)) + column * (K // META.GROUP_SIZE // 4), 1),)


@gluon_jit
def read_group(words, weight, column, group, META: gl.constexpr):
    return in_both_halves(META.decode_scale(words[0] >> group % 4 * 8 & 255), META.DTYPE)


@gluon_jit
def decode(pairs, scale, META: gl.constexpr):
    return multiply(from_float16(e2m1_pairs(pairs, unit_along_k(META)), META.DTYPE), scale, scale, META.DTYPE)


class Mxfp4Tiling(Tiling):
    unpack = unpack
    words = GluonWords(torch.int32, lambda k, n: (n, k // 8), k_axis=1, is_swizzled=True, read_pairs=read_pairs)
    pipelined = GluonDecoding(words, (4,), side_words, read_group, decode)
    is_exact_in_float16 = True

    @classmethod
    def examples(cls):
        return [(Mxfp4Layout(4, k, 2880, 32), False) for k in (4096, 2880)]

    def needs_float16(self):
        return True

    def constants(self):
        return {**super().constants(), "decode_scale": e8m0}

    def sample(self, name, shape, dtype, trial):
        if name == "scales":
            return trial.integers(*shape, below=4, dtype=dtype) + 119
        return super().sample(name, shape, dtype, trial)


class Nvfp4Tiling(Mxfp4Tiling):
    column_scales = column_scales

    @classmethod
    def examples(cls):
        return [(Nvfp4Layout(4, 4096, n, 16), False) for n in (4096, 1056)]

    def constants(self):
        return {**super().constants(), "decode_scale": e4m3}

    def sample(self, name, shape, dtype, trial):
        return (trial.uniform(*shape) * 4).to(dtype) if name == "scales" else super().sample(name, shape, dtype, trial)
