"""8-bit float codes, stored row by row, with no zero points, and a float32 scale for each block of 128 by 128."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from compat_patches.formats.layout import Layout, TensorSpec
from compat_patches.kernels.triton.formats.scales import group_of, runs_from
from compat_patches.kernels.triton.formats.tiling import GluonDecoding, GluonWords, Tiling
from compat_patches.kernels.triton.formats.words.along_k import pairs_in_rows
from compat_patches.kernels.triton.language.gluon import PAIRS, gl, gluon_jit
from compat_patches.kernels.triton.language.half2 import from_float16, multiply, pick_bytes


@dataclass(frozen=True)
class BlockFp8Layout(Layout):
    name, supported_bits = "test-block-fp8", (8,)

    def size_multiples(self):
        return 32, 1

    def tensor_specs(self):
        (k, n), codes = self.shape, torch.float8_e4m3fn
        return {
            "codes": TensorSpec((n, k), (codes,)),
            "scales": TensorSpec((-(-n // 128), self.groups), (torch.float32,)),
        }

    def dequantize(self, tensors, dtype):
        k, n = self.shape
        scales = tensors["scales"].repeat_interleave(128, 0).repeat_interleave(self.group_size, 1)[:n, :k]
        return (tensors["codes"].double() * scales).T.to(dtype)


@triton.jit
def e4m3_pairs(pairs):
    """From bytes at the top of each half, float16 values that are 256 times too small."""
    return pairs & -0x7FFF8000 | pairs >> 1 & 0x3F803F80


@triton.jit
def unpack(codes, scales, w2, w3, w4, w5, tile, start, N, K, groups, period, META: tl.constexpr):
    pairs, _unit = pairs_in_rows(codes, tile, start, N, K, META)
    run, live = runs_from(start, K, META)
    column = tile * META.value.BLOCK_N + tl.arange(0, META.value.BLOCK_N)[:, None]
    place = column // 128 * groups + group_of(run, META.value.GROUP_SIZE)[None, :]
    return e4m3_pairs(pairs), tl.load(scales + place, mask=(column < N) & live[None, :], other=0.0) * 256


@gluon_jit
def read_pairs(block, START: gl.constexpr, INPUTS: gl.constexpr, SIDE: gl.constexpr, META: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([2, 1], [8, 4], [4, 1], [1, 0])
    halves = block.slice(SIDE * 64, 64).slice(START // 2, INPUTS // 2, dim=1).load(LAYOUT).to(gl.int32)
    halves = gl.convert_layout(halves.reshape(64, INPUTS // 8, 4).permute(1, 0, 2), PAIRS, assert_trivial=True)
    return pick_bytes(halves, halves, 0x1100)


@gluon_jit
def side_words(weight, column, N, K, META: gl.constexpr):
    groups = group_of(K - 1, META.GROUP_SIZE) + 1
    return ((weight[1].to(gl.pointer_type(gl.int32)) + column // 128 * groups, 1),)


@gluon_jit
def read_group(words, weight, column, group, META: gl.constexpr):
    return in_both_halves(words[0].to(gl.float32, bitcast=True) * 256, META.DTYPE)


@triton.jit
def in_both_halves(floats, DTYPE: tl.constexpr):
    return floats.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@gluon_jit
def decode(pairs, scale, META: gl.constexpr):
    return multiply(from_float16(e4m3_pairs(pairs), META.DTYPE), scale, scale, META.DTYPE)


class BlockFp8Tiling(Tiling):
    unpack = unpack
    words = GluonWords(torch.int16, lambda k, n: (n, k // 2), k_axis=1, is_swizzled=True, read_pairs=read_pairs)
    pipelined = GluonDecoding(words, (1,), side_words, read_group, decode)
    is_exact_in_float16 = True

    @classmethod
    def examples(cls):
        return [(BlockFp8Layout(8, 4096, n, 128), False) for n in (4096, 576)]

    def needs_float16(self):
        return True

    def sample(self, name, shape, dtype, trial):
        return (
            trial.normal(*shape, dtype=dtype, scale=64)
            if name == "codes"
            else super().sample(name, shape, dtype, trial)
        )
