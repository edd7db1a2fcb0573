"""Top-k and then top-p, from a row's k highest scores and with no sort of the rest.

    out[row, n] = scores[row, n], or -inf if it is below the k-th highest, or if it is dropped thus:
    going up from the least score that is left, tokens are dropped while their probabilities sum to at most 1 - p.

More than k tokens are left if some tie with the k-th. Of equal scores, the lowest token is dropped first, as after a
stable sort. A program writes BLOCK_N scores, and reads the whole row only to count such ties.
"""

import struct
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..runtime.compiled import CompiledKernel
from ..runtime.launcher import device_for
from ..runtime.memory import readable
from ..runtime.registry import register
from ..runtime.trial import Trial
from . import best_tokens

MOST_K = 256
_DTYPES = (torch.float32, torch.float32, torch.int64, torch.float32)
_CONSTEXPRS = {"BLOCK_K": MOST_K, "BLOCK_N": 8192, "num_warps": 16}


@triton.jit(do_not_specialize=["width", "k", "least_kept", "budget_bits"])
def nucleus_kernel(
    scores: tl.tensor,
    top: tl.tensor,
    top_tokens: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    least_kept: tl.tensor,
    budget_bits: tl.tensor,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The grid is (blocks of a row, rows). `top` has the k + 1 highest scores, the highest first."""
    start, row = tl.program_id(0) * BLOCK_N, tl.program_id(1).to(tl.int64)
    scores, out, top = scores + row * width, out + row * width, top + row * (k + 1)
    rank, n = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_N)
    highest, kth = tl.load(top), tl.load(top + k - 1)
    values = tl.load(top + rank, mask=rank < k, other=float("-inf"))
    tokens = tl.load(top_tokens + row * (k + 1) + rank, mask=rank < k, other=0)
    if tl.load(top + k) < kth:
        ties = tl.sum((values == kth).to(tl.int32))
        earlier_ties = tl.sum(((values == kth) & (tokens < start)).to(tl.int32))
    else:
        anywhere, before = tl.zeros((BLOCK_N,), tl.int32), tl.zeros((BLOCK_N,), tl.int32)
        for first in range(0, width, BLOCK_N):
            is_tie = (first + n < width) & (tl.load(scores + first + n, mask=first + n < width, other=0.0) == kth)
            anywhere += is_tie.to(tl.int32)
            before += (is_tie & (first < start)).to(tl.int32)
        ties, earlier_ties = tl.sum(anywhere), tl.sum(before)

    is_above = values > kth
    weights, of_a_tie = tl.where(is_above, tl.exp(values - highest), 0.0), tl.exp(kth - highest)
    budget = budget_bits.to(tl.float32, bitcast=True) * (tl.sum(weights) + ties * of_a_tie)
    up_to = ties * of_a_tie + tl.sum(weights) - tl.cumsum(weights, 0) + weights
    is_dropped = is_above & (up_to <= budget) & (rank >= least_kept)

    # Every score below `edge` is dropped, and so are the first `surplus` that equal it.
    edge = tl.max(tl.where(is_dropped, values, kth))
    if edge > kth:
        surplus = tl.sum((is_dropped & (values == edge)).to(tl.int32))
        earlier = tl.sum(((values == edge) & (tokens < start)).to(tl.int32))
    else:
        affordable = tl.minimum(budget / tl.maximum(of_a_tie, 1e-37), ties.to(tl.float32)).to(tl.int32)
        surplus = tl.minimum(affordable, ties + tl.sum(is_above.to(tl.int32)) - least_kept)
        earlier = earlier_ties
    own = tl.load(scores + start + n, mask=start + n < width, other=0.0)
    is_surplus = (own == edge) & (earlier + tl.cumsum((own == edge).to(tl.int32), 0) <= surplus)
    tl.store(out + start + n, tl.where((own < edge) | is_surplus, float("-inf"), own), mask=start + n < width)


def nucleus(scores: Tensor, k: int, p: float, least_kept: int) -> Tensor:
    """For float32 [rows, width] scores, and k up to MOST_K and below the width."""
    scores, device = readable(scores), device_for(scores.device)
    top = best_tokens.best_tokens(scores, k + 1) if k < best_tokens.MOST_K else scores.topk(k + 1)
    tensors = (scores, *top, out := torch.empty_like(scores))
    grid = (ceil_div(scores.shape[1], _CONSTEXPRS["BLOCK_N"]), len(scores), 1)
    kernel = device.shared(CompiledKernel(nucleus_kernel, _DTYPES, _CONSTEXPRS))
    device.launch(kernel, grid, tensors, (scores.shape[1], k, least_kept, _bits_of(1 - p)))
    return out


def _bits_of(number: float) -> int:
    return int(struct.unpack("<i", struct.pack("<f", number))[0])


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    yield CompiledKernel(nucleus_kernel, _DTYPES, _CONSTEXPRS)


@register(nucleus_kernel, _examples)
def _check(trial: Trial) -> None:
    """Scores in steps of a half, so that many tie. In the first row, those that tie with the k-th are among the k."""
    width, k = trial.constexprs["BLOCK_N"] * 3 // 2, 40
    scores = (trial.normal(3, width, dtype=torch.float32) * 2).round() / 2
    scores[0, scores[0].topk(k).indices] += 0.25
    top = scores.topk(k + 1)
    left = scores.masked_fill(scores < top.values[:, k - 1 : k], -torch.inf)
    ascending, tokens = left.double().sort(stable=True)
    for p in (0.3, 0.9):
        out = trial.output(3, width, dtype=torch.float32)
        trial.launch((2, 3, 1), (scores, *top, out), (width, k, 1, _bits_of(1 - p)))
        is_dropped = ascending.softmax(-1).cumsum(-1) <= 1 - p
        trial.expect(out, left.masked_fill(is_dropped.scatter(1, tokens, is_dropped), -torch.inf), slack=0)
