"""One token through up to three dense layers, such as the attention that many MoE checkpoints leave unquantized.

    out = x @ [weight 0 | weight 1 | weight 2].T + biases

A program takes BLOCK_N rows of one weight, and asks for them before its input is ready.
"""

from collections.abc import Iterator, Sequence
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
from ..runtime.options import half_dtypes, launch_options, power_of_two
from ..runtime.registry import register
from ..runtime.trial import Trial


@triton.jit(do_not_specialize=["N0", "N1", "early"])
def dense_kernel(
    x: tl.tensor, w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, b0: tl.tensor, b1: tl.tensor, b2: tl.tensor,
    out: tl.tensor, N0: tl.tensor, N1: tl.tensor, early: tl.tensor, K: tl.constexpr, HAS_BIAS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    """BLOCK_N divides each width."""
    first = tl.program_id(0) * BLOCK_N
    weight, bias, row = w0, b0, first
    if first >= N0 + N1:
        weight, bias, row = w2, b2, first - N0 - N1
    elif first >= N0:
        weight, bias, row = w1, b1, first - N0
    n, k = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    weight += row.to(tl.int64) * K + n[:, None] * K + k
    tile, sums = tl.load(weight, mask=k < K, other=0.0, eviction_policy="evict_first"), tl.zeros((BLOCK_N,), tl.float32)
    if HAS_BIAS:
        sums += tl.load(bias + row + n).to(tl.float32)
    pdl_hand_over(USE_PDL, early)
    for start in tl.static_range(0, K, BLOCK_K):
        if start > 0:
            tile = tl.load(weight + start, mask=start + k < K, other=0.0, eviction_policy="evict_first")
        sums += tl.sum(tile.to(tl.float32) * tl.load(x + start + k, mask=start + k < K, other=0.0).to(tl.float32), 1)
    tl.store(out + first + n, sums)


def dense_token(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
    """All are readable and of x's dtype. There is a bias for each weight, or none."""
    x, device, widths = readable(x), device_for(x.device), [len(weight) for weight in weights]
    tensors = (x, *[*weights, x, x][:3], *[*biases, x, x, x][:3], x.new_empty((*x.shape[:-1], sum(widths))))
    constants = _constexprs(x.shape[-1], widths, bool(biases), device.gpu)
    grid, numbers = (sum(widths) // constants["BLOCK_N"], 1, 1), (*[*widths, 0][:2], device.hands_over_early)
    device.launch(kernel_variant(dense_kernel, tensors, constants), grid, tensors, numbers)
    return tensors[-1]


def _constexprs(k: int, widths: Sequence[int], has_bias: bool, gpu: GpuInfo) -> dict[str, Any]:
    """A program holds 8,192 weights at a time."""
    block_k = min(power_of_two(k), 4096)
    block_n = min(8192 // block_k, *(width & -width for width in widths))
    return {"K": k, "HAS_BIAS": has_bias, "BLOCK_N": block_n, "BLOCK_K": block_k, **launch_options(4, gpu.has_pdl)}


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    yield CompiledKernel(dense_kernel, [half_dtypes(gpu)[-1]] * 8, _constexprs(4160, (8, 4, 4), True, gpu))


@register(dense_kernel, _examples)
def _check(trial: Trial) -> None:
    c, dtype = trial.constexprs, trial.dtypes[0]
    widths = [blocks * c["BLOCK_N"] for blocks in (2, 1, 3)]
    x, out = trial.normal(c["K"], dtype=dtype, scale=c["K"] ** -0.5), trial.output(sum(widths), dtype=dtype)
    weights, biases = ([trial.normal(n, *k, dtype=dtype) for n in widths] for k in ([c["K"]], []))
    trial.launch((6, 1, 1), (x, *weights, *biases, out), (*widths[:2], 1))
    trial.expect(out, torch.cat(weights).double() @ x.double() + torch.cat(biases).double() * c["HAS_BIAS"])
