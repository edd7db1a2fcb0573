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


@triton.jit
def dense_kernel(
    x: tl.tensor, w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, b0: tl.tensor, b1: tl.tensor, b2: tl.tensor,
    out: tl.tensor, K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, HAS_BIAS: tl.constexpr,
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
    weight += (row + n[:, None]) * K + k
    tile, sums = tl.load(weight, mask=k < K, other=0.0), tl.zeros((BLOCK_N,), tl.float32)
    if HAS_BIAS:
        sums += tl.load(bias + row + n).to(tl.float32)
    pdl_hand_over(USE_PDL)
    for start in tl.static_range(0, K, BLOCK_K):
        if start > 0:
            tile = tl.load(weight + start, mask=start + k < K, other=0.0)
        sums += tl.sum(tile.to(tl.float32) * tl.load(x + start + k, mask=start + k < K, other=0.0).to(tl.float32), 1)
    tl.store(out + first + n, sums)


def dense_token(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
    """All are readable and of x's dtype. There is a bias for each weight, or none."""
    x, device, widths = readable(x), device_for(x.device), [len(weight) for weight in weights]
    tensors = (x, *[*weights, x, x][:3], *[*biases, x, x, x][:3], x.new_empty((*x.shape[:-1], sum(widths))))
    constants = _constexprs(x.shape[-1], widths, bool(biases), device.gpu)
    device.launch(kernel_variant(dense_kernel, tensors, constants), _grid(constants), tensors, ())
    return tensors[-1]


def _grid(c: dict[str, Any]) -> tuple[int, int, int]:
    return (c["N0"] + c["N1"] + c["N2"]) // c["BLOCK_N"], 1, 1


def _constexprs(k: int, widths: Sequence[int], has_bias: bool, gpu: GpuInfo) -> dict[str, Any]:
    """A program holds 8,192 weights at a time."""
    block_k = min(power_of_two(k), 4096)
    block_n = min(8192 // block_k, *(width & -width for width in widths))
    sizes = dict(zip(("K", "N0", "N1", "N2"), (k, *widths, 0, 0)))
    return {**sizes, "HAS_BIAS": has_bias, "BLOCK_N": block_n, "BLOCK_K": block_k, **launch_options(4, gpu.has_pdl)}


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    yield CompiledKernel(dense_kernel, [half_dtypes(gpu)[-1]] * 8, _constexprs(4160, (8, 4, 4), True, gpu))


@register(dense_kernel, _examples)
def _check(trial: Trial) -> None:
    """The rows of the weights are windows on one random sequence, since drawing them all would be slow."""
    c, dtype = trial.constexprs, trial.dtypes[0]
    k, widths = c["K"], [c["N0"], c["N1"], c["N2"]]
    x, values = trial.normal(k, dtype=dtype, scale=k**-0.5), trial.normal(k + sum(widths) - 1, dtype=dtype)
    bias, out = trial.normal(sum(widths), dtype=dtype), trial.output(sum(widths), dtype=dtype)
    parts = (*values.unfold(0, k, 1).split(widths), *bias.split(widths))
    operands = (each.clone(memory_format=torch.contiguous_format) if len(each) else x for each in parts)
    trial.launch(_grid(c), (x, *operands, out))
    exact = torch.cat([rows @ x.double() for rows in values.double().unfold(0, k, 1).split(256)])
    trial.expect(out, exact + bias.double() * c["HAS_BIAS"])
