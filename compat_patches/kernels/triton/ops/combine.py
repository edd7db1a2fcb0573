"""Adds up the results of each token's experts. A slot whose id names no expert adds nothing.

    out[token, :N] = sum over rank of topk_weights[token, rank] * results[token * top_k + rank, :N]
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from ...device import GpuInfo
from ..language.hopper import pdl_hand_over
from ..runtime.compiled import CompiledKernel
from ..runtime.options import ELEMENTWISE_BLOCK_N, for_elementwise, half_dtypes
from ..runtime.registry import register
from ..runtime.trial import Trial


@triton.jit(do_not_specialize=["top_k", "experts", "N", "early"])
def combine_kernel(
    results: tl.tensor, out: tl.tensor, topk_ids: tl.tensor, topk_weights: tl.tensor, top_k: tl.tensor,
    experts: tl.tensor, N: tl.tensor, early: tl.tensor, N_ALIGN: tl.constexpr, RANKS: tl.constexpr,
    BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    pdl_hand_over(USE_PDL, early)
    N = N // N_ALIGN * N_ALIGN
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_N,), tl.float32)
    for first in range(0, top_k, RANKS):
        for i in tl.static_range(RANKS):  # unrolled, so that the loads wait together
            slot = token * top_k + first + i
            expert = tl.load(topk_ids + slot, mask=first + i < top_k, other=-1)
            live = (expert >= 0) & (expert < experts)
            result = tl.load(results + slot * N + column, mask=live & (column < N), other=0.0)
            total += result.to(tl.float32) * tl.load(topk_weights + slot, mask=live, other=0.0).to(tl.float32)
    tl.store(out + token * N + column, total, mask=column < N)


def combine_variant(width: int, dtype: torch.dtype, weights_dtype: torch.dtype, gpu: GpuInfo) -> CompiledKernel:
    dtypes = (dtype, dtype, torch.int64, weights_dtype)
    return CompiledKernel(combine_kernel, dtypes, for_elementwise(width, gpu, RANKS=4))


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    for dtype, weights_dtype in zip(half_dtypes(gpu), (torch.float32, torch.bfloat16)):
        yield combine_variant(2048, dtype, weights_dtype, gpu)


@register(combine_kernel, _examples)
def _check(trial: Trial) -> None:
    tokens, top_k, experts, width = 3, 6, 4, ELEMENTWISE_BLOCK_N + 3 * trial.constexprs["N_ALIGN"]
    topk_ids = torch.arange(tokens * top_k).view(tokens, top_k) % (experts + 3) - 1
    is_chosen = ((topk_ids >= 0) & (topk_ids < experts))[..., None]
    results = trial.normal(tokens, top_k, width, dtype=trial.dtypes[0]).masked_fill(~is_chosen, torch.nan)
    weights = trial.normal(tokens, top_k, dtype=trial.dtypes[3])
    out = trial.output(tokens, width, dtype=trial.dtypes[1])
    trial.launch((tokens, 2, 1), (results, out, topk_ids, weights), (top_k, experts, width, 1))
    trial.expect(out, (results.double() * weights.double()[..., None]).nansum(1))
