"""A dense product with a weight for each head, as latent attention has on either side. Any strides will do.

    out[row, head, :N] = x[row, head, :K] @ weights[head, :K, :N]
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..language.hopper import pdl_hand_over
from ..language.tile_ops import product
from ..runtime.compiled import CompiledKernel
from ..runtime.launcher import device_for, kernel_variant
from ..runtime.memory import readable
from ..runtime.options import half_dtypes, launch_options, power_of_two
from ..runtime.registry import register
from ..runtime.trial import Trial

_BLOCK_M, _BLOCK_N = 16, 32


@triton.jit(do_not_specialize=["rows", "early"])
def per_head_kernel(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, rows: tl.tensor, early: tl.tensor, HEADS: tl.constexpr,
    K: tl.constexpr, N: tl.constexpr, X_ROW: tl.constexpr, X_HEAD: tl.constexpr, W_HEAD: tl.constexpr,
    W_K: tl.constexpr, W_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_hand_over(USE_PDL, early)
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n, head = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], tl.program_id(2)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + row * X_ROW + head * X_HEAD + k[None, :], mask=(row < rows) & (k[None, :] < K), other=0.0)
        tile = tl.load(weights + head * W_HEAD + k[:, None] * W_K + n * W_N, mask=(k[:, None] < K) & (n < N), other=0.0)
        total += product(inputs, tile)
    tl.store(out + (row * HEADS + head) * N + n, total, mask=(row < rows) & (n < N))


def per_head(x: Tensor, weights: Tensor) -> Tensor:
    x = x if x.stride(2) == 1 and x.data_ptr() % 16 == 0 else readable(x)
    weights = weights if weights.data_ptr() % 16 == 0 else readable(weights)
    tensors, device = (x, weights, x.new_empty(*x.shape[:2], weights.shape[2])), device_for(x.device)
    kernel = kernel_variant(per_head_kernel, tensors, _constexprs(x, weights, device.gpu))
    device.launch(kernel, _grid(tensors[2]), tensors, (len(x), device.hands_over_early))
    return tensors[2]


def _grid(out: Tensor) -> tuple[int, int, int]:
    return ceil_div(len(out), _BLOCK_M), ceil_div(out.shape[2], _BLOCK_N), out.shape[1]


def _constexprs(x: Tensor, weights: Tensor, gpu: GpuInfo) -> dict[str, Any]:
    """Where there is room, all of K arrives in one round of loads."""
    most = 512 if gpu.capability >= (8, 0) and x.element_size() == 2 else 32
    names = ("HEADS", "K", "N", "X_ROW", "X_HEAD", "W_HEAD", "W_K", "W_N")
    sizes = dict(zip(names, (*weights.shape, *x.stride()[:2], *weights.stride())))
    blocks = {"BLOCK_M": _BLOCK_M, "BLOCK_N": _BLOCK_N, "BLOCK_K": min(max(power_of_two(x.shape[2]), 16), most)}
    return {**sizes, **blocks, **launch_options(4, gpu.has_pdl)}


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    both = torch.empty(512, 4, 192 + 256, dtype=half_dtypes(gpu)[-1], device="meta")
    for weights in (both[..., :192].permute(1, 2, 0), both[..., 192:].transpose(0, 1)):
        x = both.new_empty(1, *weights.shape[:2])
        yield CompiledKernel(per_head_kernel, [both.dtype] * 3, _constexprs(x, weights, gpu))


@register(per_head_kernel, _examples)
def _check(trial: Trial) -> None:
    c, dtype, rows = trial.constexprs, trial.dtypes[0], _BLOCK_M + 1
    shapes = ((rows, c["HEADS"], c["K"]), (c["HEADS"], c["K"], c["N"]))
    strides = ((c["X_ROW"], c["X_HEAD"], 1), (c["W_HEAD"], c["W_K"], c["W_N"]))
    memories = [trial.normal(1 + sum((n - 1) * s for n, s in zip(*own)), dtype=dtype) for own in zip(shapes, strides)]
    x, weights = (Tensor.as_strided(*own).double() for own in zip(memories, shapes, strides))
    out = trial.output(rows, c["HEADS"], c["N"], dtype=dtype)
    trial.launch(_grid(out), (*memories, out), (rows, 1))
    trial.expect(out, (x.transpose(0, 1) @ weights).transpose(0, 1))
