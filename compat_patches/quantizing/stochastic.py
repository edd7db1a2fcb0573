"""Rounds a quantized weight plus a small change so that the change survives.

A step between two 4-bit values is many times an adapter's change, so the nearest value is nearly always the old one.
Stochastic rounding takes either neighbour, with the odds that make the mean exact. Its errors are independent, and so
mostly cancel in a product. Moving only the weights that change most is far worse, since all outputs then err alike.
"""

from __future__ import annotations

import torch
from torch import Tensor

_BEARABLE_LOSS = 0.05  # of a change. Below it, rounding to nearest is better, since it has half the squared error


def goes_up(target: Tensor, change: Tensor, low: Tensor, step: Tensor, generator: torch.Generator) -> Tensor:
    """Whether each weight becomes `low + step`, and not `low`. `change` is the part of `target` that was added."""
    part = (target - low) / step
    lost = (target - low - step * (part > 0.5)) * change
    is_biased = lost.sum() > _BEARABLE_LOSS * change.square().sum() + 3 * lost.norm()  # and not by chance
    draws = torch.rand(part.shape, generator=generator, dtype=part.dtype, device=part.device)
    return part > torch.where(is_biased & (change != 0), draws, 0.5)
