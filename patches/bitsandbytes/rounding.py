"""Chooses the codes of a merged weight anew, so that they keep the adapter."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from compat_patches.quantizing.stochastic import goes_up

from .fast_kernel import four_bit_weight

_WEIGHTS_PER_BLOCK = 1 << 22  # bounds the temporaries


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
        block = target[rows].float()
        write(weight, rows, block, block - before[rows], generator)


def _eight_bits(weight: Any, rows: slice, target: Tensor, change: Tensor, generator: torch.Generator) -> None:
    step = weight.SCB[rows, None] / 127
    below = (target / step).nan_to_num().floor().clamp(-127, 126)
    weight.data[rows] = below + goes_up(target, change, below * step, step, generator)


def _four_bits(weight: Any, rows: slice, target: Tensor, change: Tensor, generator: torch.Generator) -> None:
    layout: Any
    layout, tensors, _ = four_bit_weight(weight, weight.quant_state)
    values = sorted(set(layout.table))  # FP4 has two zeros
    levels = torch.tensor(values, dtype=torch.float32, device=target.device)
    codes = torch.tensor([layout.table.index(value) for value in values], dtype=torch.uint8, device=target.device)
    scales = layout.scales(tensors, rows, torch.float32).repeat_interleave(layout.run, 1)
    below = torch.bucketize((target / scales).nan_to_num(), levels[1:-1])
    is_up = goes_up(target, change, levels.take(below) * scales, levels.diff().take(below) * scales, generator)
    chosen = codes.take(below + is_up).flatten()
    first, pairs = rows.start * layout.in_features // 2, len(chosen) // 2
    both = chosen[: 2 * pairs].view(pairs, 2)
    weight.data.view(-1).view(torch.uint8)[first : first + pairs] = both[:, 0] * 16 + both[:, 1]
