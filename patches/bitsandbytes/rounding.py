"""Rounds a quantized weight plus a small change so that the change survives.

A step between two 4-bit values is many times an adapter's change, so the nearest value is nearly always the old one.
Stochastic rounding takes either neighbour, with the odds that make the mean exact. Its errors are independent, and so
mostly cancel in a product. Moving only the weights that change most is far worse, since all rows then err alike.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .fast_kernel import four_bit_weight

_WEIGHTS_PER_BLOCK = 1 << 22  # bounds the temporaries
_ENOUGH = 0.95  # of a change. Where rounding to nearest keeps that much it stays, for it has half the squared error


def values_of(layer: Any) -> Tensor:
    """The dense weight of a `Linear4bit` or a `Linear8bitLt`, as PEFT reads it."""
    from bitsandbytes import functional

    weight = layer.weight
    if hasattr(weight, "quant_state"):
        return functional.dequantize_4bit(weight.data, weight.quant_state)  # type: ignore[no-any-return]
    scales = layer.state.SCB if weight.SCB is None else weight.SCB
    return functional.int8_vectorwise_dequant(weight.data, scales.to(weight.device))  # type: ignore[no-any-return]


def round_again(weight: Any, target: Tensor, before: Tensor, seed: int) -> None:
    """bitsandbytes has just made `weight` from `target`. Its scales stay, and its codes are chosen anew."""
    outputs, inputs = target.shape
    step = 2 * max(1, _WEIGHTS_PER_BLOCK // 2 // inputs)  # even, so that each block starts a byte
    generator = torch.Generator(target.device).manual_seed(seed)
    write = _four_bits if hasattr(weight, "quant_state") else _eight_bits
    for start in range(0, outputs, step):
        rows = slice(start, min(start + step, outputs))
        write(weight, rows, target[rows].float(), before[rows].float(), generator)


def _eight_bits(weight: Any, rows: slice, target: Tensor, before: Tensor, generator: torch.Generator) -> None:
    step = weight.SCB[rows, None] / 127
    below = (target / step).nan_to_num().floor().clamp(-127, 126)
    weight.data[rows] = below + _goes_up(target, before, below * step, step, generator)


def _four_bits(weight: Any, rows: slice, target: Tensor, before: Tensor, generator: torch.Generator) -> None:
    layout: Any
    layout, tensors, _ = four_bit_weight(weight, weight.quant_state)
    values = sorted(set(layout.table))  # FP4 has two zeros
    levels = torch.tensor(values, dtype=torch.float32, device=target.device)
    codes = torch.tensor([layout.table.index(value) for value in values], dtype=torch.uint8, device=target.device)
    scales = layout.scales(tensors, rows, torch.float32).repeat_interleave(layout.run, 1)
    below = torch.bucketize((target / scales).nan_to_num(), levels[1:-1])
    goes_up = _goes_up(target, before, levels.take(below) * scales, levels.diff().take(below) * scales, generator)
    chosen = codes.take(below + goes_up).flatten()
    first, pairs = rows.start * layout.in_features // 2, len(chosen) // 2
    both = chosen[: 2 * pairs].view(pairs, 2)
    weight.data.view(-1).view(torch.uint8)[first : first + pairs] = both[:, 0] * 16 + both[:, 1]


def _goes_up(target: Tensor, before: Tensor, low: Tensor, step: Tensor, generator: torch.Generator) -> Tensor:
    """Whether each weight becomes `low + step`, and not `low`."""
    part, change = (target - low) / step, target - before
    kept = ((low + step * (part > 0.5) - before) * change).sum()
    draws = torch.rand(part.shape, generator=generator, dtype=part.dtype, device=part.device)
    return part > torch.where(kept >= _ENOUGH * change.square().sum(), 0.5, draws)
