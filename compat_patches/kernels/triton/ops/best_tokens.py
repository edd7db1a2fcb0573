"""The few highest scores of a vocabulary, the highest first. Among equal scores the first wins, and NaN counts as -inf.

    best_scores[row, :k], best_tokens[row, :k] = the k highest of scores[row] - log(noise[row]), and where they are
    best_tokens[row, :k]                       = forced[row]                    where that is not negative

With exponential noise the best token is a draw from softmax(scores), by the Gumbel trick. One launch finds the best of
each block of a row, and the next the best of those. torch's `topk` takes twenty launches.
"""

from collections.abc import Callable, Iterator
from typing import Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..runtime.compiled import CompiledKernel, Grid
from ..runtime.launcher import device_for
from ..runtime.memory import readable
from ..runtime.registry import register
from ..runtime.trial import Trial

MOST_K = 64  # it takes one turn for each, so beyond this torch is faster
_BLOCK_N = 4096
_DTYPES = (torch.float32, torch.float32, torch.int64, torch.int64, torch.float32, torch.int64)
_CONSTEXPRS = {"BLOCK_K": MOST_K, "BLOCK_N": _BLOCK_N, "num_warps": 8}

Launch = Callable[[Grid, tuple[Tensor, ...], tuple[int, ...]], None]


@triton.jit(do_not_specialize=["width", "k", "has_noise", "has_tokens", "has_forced"])
def best_tokens_kernel(
    scores: tl.tensor, noise: tl.tensor, tokens: tl.tensor, forced: tl.tensor, best_scores: tl.tensor,
    best_tokens: tl.tensor, width: tl.tensor, k: tl.tensor, has_noise: tl.tensor, has_tokens: tl.tensor,
    has_forced: tl.tensor, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    """The grid is (rows, blocks of a row). `tokens` says whose the scores are, after the first launch."""
    row, start, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N, tl.arange(0, BLOCK_N)
    place, live = row * width + start + n, start + n < width
    own = tl.load(scores + place, mask=live, other=float("-inf"))
    own -= tl.log(tl.load(noise + place, mask=live & (has_noise != 0), other=1.0))
    # Integers in the order of the floats. The low bits settle a tie.
    bits = tl.where(own == own, tl.where(own == 0, 0.0, own), float("-inf")).to(tl.int32, bitcast=True)
    keys = (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) + 2**31) * BLOCK_N + (BLOCK_N - 1 - n)
    rank, best = tl.arange(0, BLOCK_K), tl.zeros((BLOCK_K,), tl.int64)
    for turn in range(k):
        highest = tl.max(keys)
        best, keys = tl.where(rank == turn, highest, best), tl.where(keys == highest, 0, keys)

    ordered = (best // BLOCK_N - 2**31).to(tl.int32)
    token = tl.minimum(start + BLOCK_N - 1 - best % BLOCK_N, width - 1)
    if has_tokens != 0:
        token = tl.load(tokens + row * width + token)
    given = tl.load(forced + row, mask=has_forced != 0, other=-1)
    out = (row * tl.num_programs(1) + tl.program_id(1)) * k + rank
    values = tl.where(ordered < 0, ordered ^ 0x7FFFFFFF, ordered).to(tl.float32, bitcast=True)
    tl.store(best_scores + out, values, mask=rank < k)
    tl.store(best_tokens + out, tl.where(given < 0, token, given), mask=rank < k)


def best_tokens(
    scores: Tensor, k: int, noise: Optional[Tensor] = None, forced: Optional[Tensor] = None
) -> tuple[Tensor, Tensor]:
    """As `scores.topk(k)`, for float32 [rows, width] scores and k up to MOST_K."""
    device = device_for(scores.device)
    kernel = device.shared(CompiledKernel(best_tokens_kernel, _DTYPES, _CONSTEXPRS))
    return _block_by_block(lambda *launch: device.launch(kernel, *launch), readable(scores), k, noise, forced)


def _block_by_block(
    launch: Launch, scores: Tensor, k: int, noise: Optional[Tensor], forced: Optional[Tensor]
) -> tuple[Tensor, Tensor]:
    tokens = None
    while tokens is None or scores.shape[1] > k:
        (rows, width), blocks = scores.shape, ceil_div(scores.shape[1], _BLOCK_N)
        best = scores.new_empty(rows, blocks * k), scores.new_empty(rows, blocks * k, dtype=torch.int64)
        optional = (noise, tokens, forced)
        tensors = (other if each is None else each for each, other in zip(optional, (scores, best[1], best[1])))
        launch((rows, blocks, 1), (scores, *tensors, *best), (width, k, *(int(each is not None) for each in optional)))
        (scores, tokens), noise = best, None
    return scores, tokens


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    yield CompiledKernel(best_tokens_kernel, _DTYPES, _CONSTEXPRS)


@register(best_tokens_kernel, _examples)
def _check(trial: Trial) -> None:
    """Whole scores, so that several tie. The last block has fewer than k."""
    width, forced = _BLOCK_N + 3, torch.tensor([-1, 0, -1, -1])
    scores, noise = trial.normal(4, width, dtype=torch.float32).round(), 1 - trial.uniform(4, width)
    scores[2, :-2], scores[3] = -torch.inf, torch.nan
    found = _block_by_block(trial.launch, trial.put(scores), 5, None, None)
    for got, want in zip(found, scores.nan_to_num(-torch.inf, neginf=-torch.inf).sort(descending=True, stable=True)):
        trial.expect(got, want[:, :5], slack=0)
    _, drawn = _block_by_block(trial.launch, trial.put(scores), 1, noise, forced)
    trial.expect(drawn[:, 0], torch.where(forced < 0, (scores - noise.log()).argmax(-1), forced))
