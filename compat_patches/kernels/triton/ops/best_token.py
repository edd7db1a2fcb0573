"""The token that greedy decoding or a draw takes. Among equal scores the first wins, and NaN never does.

    out[row] = argmax(scores[row] - log(noise[row]))        without noise, argmax(scores[row])
    out[row] = forced[row]                                  where that is not negative

With exponential noise it is a draw from softmax(scores), by the Gumbel trick. One launch finds the best of each block
of a row, and a second the best of those.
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

_BLOCK_N = 2048
_DTYPES = (torch.float32, torch.float32, torch.int64, torch.int64, torch.float32, torch.int64)
_CONSTEXPRS = {"BLOCK_N": _BLOCK_N, "num_warps": 8}


@triton.jit(do_not_specialize=["width", "has_noise", "is_final"])
def best_token_kernel(
    scores: tl.tensor, noise: tl.tensor, tokens: tl.tensor, forced: tl.tensor, best_scores: tl.tensor,
    best_tokens: tl.tensor, width: tl.tensor, has_noise: tl.tensor, is_final: tl.tensor, BLOCK_N: tl.constexpr,
) -> None:
    """The grid is (rows, blocks of a row). `tokens` says whose the scores are. Only the final launch reads it."""
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    own = tl.load(scores + row * width + n, mask=n < width, other=float("-inf"))
    own -= tl.log(tl.load(noise + row * width + n, mask=(n < width) & (has_noise != 0), other=1.0))
    own = tl.where(own == own, own, float("-inf"))
    best = tl.max(own)
    token = tl.min(tl.where(own == best, n, width - 1)).to(tl.int64)
    if is_final != 0:
        given = tl.load(forced + row)
        token = tl.where(given < 0, tl.load(tokens + row * width + token), given)
    place = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(best_scores + place, best)
    tl.store(best_tokens + place, token)


def best_token(scores: Tensor, noise: Optional[Tensor], forced: Tensor) -> Tensor:
    """[rows, 1] for float32 [rows, width] scores, of up to four million tokens."""
    device = device_for(scores.device)
    kernel = device.shared(CompiledKernel(best_token_kernel, _DTYPES, _CONSTEXPRS))
    return _in_two_launches(lambda *launch: device.launch(kernel, *launch), readable(scores), noise, forced)


def _in_two_launches(
    launch: Callable[[Grid, tuple[Tensor, ...], tuple[int, ...]], None],
    scores: Tensor,
    noise: Optional[Tensor],
    forced: Tensor,
) -> Tensor:
    tokens = forced
    for is_final in (0, 1):
        rows, blocks = len(scores), ceil_div(scores.shape[1], _BLOCK_N)
        best = scores.new_empty(rows, blocks), forced.new_empty(rows, blocks)
        tensors = (scores, scores if noise is None else noise, tokens, forced, *best)
        launch((rows, blocks, 1), tensors, (scores.shape[1], int(noise is not None), is_final))
        (scores, tokens), noise = best, None
    return tokens


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    yield CompiledKernel(best_token_kernel, _DTYPES, _CONSTEXPRS)


@register(best_token_kernel, _examples)
def _check(trial: Trial) -> None:
    """Whole scores, so that several tie."""
    width, forced = _BLOCK_N * 5 // 2 + 1, torch.tensor([-1, 0, -1, -1])
    scores, noise = trial.normal(4, width, dtype=torch.float32).round(), 1 - trial.uniform(4, width)
    scores[2, :-3], scores[3] = -torch.inf, torch.nan
    for own in (None, noise):
        got = _in_two_launches(trial.launch, trial.put(scores), own, trial.put(forced))
        best = (scores if own is None else scores - own.log()).argmax(-1)
        trial.expect(got[:, 0], torch.where(forced < 0, best, forced))
