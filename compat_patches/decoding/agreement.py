"""Holds a new graph's logits against the eager model's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# How far rounding alone takes the logits of two right computations apart, in most models and with room to spare.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 0.16}
# Some deep models amplify it far more. They get a multiple of what another rounding does to their own code, with a cap.
_TIMES_THEIR_OWN, _MOST_TOLERANCE = 2, 0.75
_NUDGED_EVERY = 8  # elements
ADDITIONS = (Tensor.add, Tensor.__add__, torch.add)
TOP_K = (torch.topk, Tensor.topk)


class LogitsMismatch(Exception):
    """The graph ran, and its logits are not the eager model's."""


class RecordedRouting(TorchFunctionMode):
    """Keeps what each `topk` chose."""

    def __init__(self) -> None:
        super().__init__()
        self.choices: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in TOP_K:
            self.choices.append(result[1])
        return result


class ForcedRouting(TorchFunctionMode):
    """Has the eager model's routers choose as the graph's did. Else rounding would tip a near tie in some sequence.

    `padded` and `real` are the (sequences, width) of the graph and of the batch.
    """

    def __init__(self, choices: Sequence[Tensor], padded: Sequence[int], real: Sequence[int]) -> None:
        super().__init__()
        self._choices, self._padded, self._real = iter(choices), padded, real

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in TOP_K or (chosen := next(self._choices, None)) is None:
            return result
        (rows, columns), (sequences, width), scores = self._padded, self._real, [*args, *(kwargs or {}).values()][0]
        is_by_token = chosen.numel() * sequences * width == result[1].numel() * rows * columns
        if not is_by_token or chosen.numel() % (rows * columns) or scores.shape[:-1] != result[1].shape[:-1]:
            return result
        chosen = chosen.reshape(rows, columns, -1)[:sequences, :width].reshape(result[1].shape)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))


class OtherRounding(TorchFunctionMode):
    """Moves some elements of each residual sum and rotation by a unit in the last place, as other kernels would."""

    def __init__(self) -> None:
        super().__init__()
        self._sums = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        shapes = [each.shape for each in args if isinstance(each, Tensor) and each.is_floating_point()]
        if func in ADDITIONS and shapes == [result.shape] * 2 and result.dim() >= 3:
            self._sums += 1
            some = result[..., self._sums % _NUDGED_EVERY :: _NUDGED_EVERY]
            some.mul_(1 + (-1) ** (self._sums // _NUDGED_EVERY) * torch.finfo(result.dtype).eps)
        return result


def without_padding(got: Tensor, want: Tensor, mask: Tensor | None, lengths: Sequence[int]) -> Tensor:
    """Each kind of attention gives a prompt's masked tokens values of its own, so there `want` stands for `got`."""
    if mask is None or got.shape != want.shape or got.shape[1] == 1:
        return got
    positions = torch.tensor(lengths, device=mask.device)[:, None] + torch.arange(got.shape[1], device=mask.device)
    is_real = mask.bool().gather(1, positions.clamp(max=mask.shape[1] - 1))
    return torch.where(is_real[..., None].to(got.device), got, want.to(got.device))


def check_logits(
    got: Tensor, want: Tensor, counts: Sequence[int], dtype: torch.dtype, rounded_otherwise: Callable[[], Tensor]
) -> None:
    """`dtype` is that of the activations. The function gives `want` again, under `OtherRounding`."""
    if got.shape != want.shape:
        raise LogitsMismatch(f"its captured step gave logits of {tuple(got.shape)}, and not {tuple(want.shape)}")
    errors = _ranked_errors(got, want, counts)
    limits = [_TOLERANCE[dtype]] * len(errors)
    if limits[0] < errors[0] <= _MOST_TOLERANCE:
        # Rank for rank. Which tokens a rounding upsets is chance, but one that it upsets must not excuse all others.
        noise = _ranked_errors(rounded_otherwise(), want, counts)
        limits = [max(limit, _TIMES_THEIR_OWN * own) for limit, own in zip(limits, noise)]
    for error, limit in zip(errors, limits):
        if not error <= limit:
            raise LogitsMismatch(
                f"the logits of its captured step were {error:.1%} off the eager model's, "
                f"where {dtype} allows {limit:.1%}"
            )


def _ranked_errors(got: Tensor, want: Tensor, counts: Sequence[int]) -> list[float]:
    """Each token's, by the norm of its error or by its worst logit. The largest, or NaN, is first."""
    errors = []
    for own, expected, count in zip(got, want.to(got.device), counts):  # one at a time, since logits are large
        own, expected = own[:count].float(), expected[:count].float()
        difference = torch.where(own == expected, 0, own - expected)  # a model may rule tokens out with -inf
        expected = expected.nan_to_num(neginf=0)
        both = (difference.norm(order, -1) / expected.norm(order, -1).clamp(min=1e-30) for order in (2, torch.inf))
        errors.append(torch.maximum(*both))
    return torch.cat(errors).cpu().sort(descending=True).values.tolist()
