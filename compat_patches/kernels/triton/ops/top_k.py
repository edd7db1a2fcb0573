"""A router's choice of experts. A program takes one row, and among equal values the first wins.

    values[row, :K], indices[row, :K] = the K largest of x[row, :N], the largest first, and where they are
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...device import GpuInfo
from ..language.hopper import pdl_hand_over
from ..runtime.compiled import CompiledKernel
from ..runtime.launcher import device_for, kernel_variant
from ..runtime.memory import readable
from ..runtime.options import launch_options, power_of_two
from ..runtime.registry import register
from ..runtime.trial import Trial

MOST_WIDTH, MOST_K = 1024, 32


@triton.jit
def top_k_kernel(
    x: tl.tensor, values: tl.tensor, indices: tl.tensor, N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_hand_over(USE_PDL, early=0)
    row, column = tl.program_id(0), tl.arange(0, BLOCK_N)
    scores = tl.load(x + row * N + column, mask=column < N, other=0.0)
    # Integers in the order of the floats, with NaN on top as in torch. The low bits settle a tie.
    floats = scores.to(tl.float32)
    bits = floats.to(tl.int32, bitcast=True)
    ordered = tl.where(floats != floats, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
    keys = tl.where(column < N, (ordered.to(tl.int64) + 2**31) * BLOCK_N + BLOCK_N - column, 0)
    place = tl.full((BLOCK_N,), K, tl.int32)
    for rank in tl.static_range(K):
        is_best = keys == tl.max(keys)
        place, keys = tl.where(is_best, rank, place), tl.where(is_best, 0, keys)
    tl.store(values + row * K + place, scores, mask=place < K)
    tl.store(indices + row * K + place, column, mask=place < K)


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `x.topk(k)`."""
    (*rows, width), device = x.shape, device_for(x.device)
    tensors = (readable(x), x.new_empty((*rows, k)), x.new_empty((*rows, k), dtype=torch.int64))
    kernel = kernel_variant(top_k_kernel, tensors, top_k_constexprs(width, k, device.gpu))
    device.launch(kernel, (x.numel() // width, 1, 1), tensors, ())
    return tensors[1:]


def top_k_constexprs(width: int, k: int, gpu: GpuInfo) -> dict[str, Any]:
    """One warp finds a maximum without shared memory."""
    return {"N": width, "K": k, "BLOCK_N": power_of_two(width), **launch_options(1, gpu.has_pdl)}


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    for dtype, width, k in ((torch.float32, 128, 8), (torch.float16, 60, 4)):
        yield CompiledKernel(top_k_kernel, (dtype, dtype, torch.int64), top_k_constexprs(width, k, gpu))


@register(top_k_kernel, _examples)
def _check(trial: Trial) -> None:
    (dtype, *_), width, k = trial.dtypes, trial.constexprs["N"], trial.constexprs["K"]
    x = trial.normal(4, width, dtype=dtype)
    x[1], x[2] = x[1].round() + 8, -x[2].abs()  # ties, and negative numbers only
    values, indices = trial.output(4, k, dtype=dtype), trial.output(4, k, dtype=torch.int64)
    trial.launch((4, 1, 1), (x, values, indices))
    for got, want in zip((values, indices), x.sort(descending=True, stable=True)):
        trial.expect(got, want[:, :k], slack=0)
