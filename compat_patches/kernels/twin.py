"""The plain-torch twin of the dequantize kernel, for the CPU and for cards that Triton cannot serve."""

from __future__ import annotations

import torch
from torch import Tensor

from .layouts import Layout

_WEIGHTS_PER_BLOCK = 1 << 22  # bounds the temporaries, which are several times the size of what they produce


def dequantize(
    layout: Layout, qweight: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The dense [K, N] weight."""
    k_total, n = layout.in_features, layout.out_features
    exact = torch.promote_types(dtype, torch.float32)
    dense = torch.empty(k_total, n, dtype=dtype, device=qweight.device)
    if layout.format == "awq":
        zeros = _awq_codes(zeros)
    elif layout.format == "gptq":
        zeros = (_stream_codes(zeros.T, layout.bits).T + layout.zero_offset) & (2**layout.bits - 1)
    zeros, scales = zeros.to(exact), scales.to(exact)

    depth = max(32, _WEIGHTS_PER_BLOCK // n // 32 * 32)
    for start in range(0, k_total, depth):
        stop = min(start + depth, k_total)
        if layout.format == "hqq":
            codes = _hqq_codes(qweight[:, start:stop], layout).unflatten(0, (-1, layout.groups))
            block = ((codes - zeros[:, start:stop]) * scales[:, start:stop]).flatten(0, 1).T
        else:
            if layout.format == "awq":
                codes = _awq_codes(qweight[start:stop])
            else:
                codes = _stream_codes(qweight[start * layout.bits // 32 : stop * layout.bits // 32], layout.bits)
            if g_idx is None:
                group = torch.arange(start, stop, device=dense.device) // layout.group_size
            else:
                group = g_idx[start:stop].clamp(0, layout.groups - 1)
            block = codes.to(exact).sub_(zeros.index_select(0, group)).mul_(scales.index_select(0, group))
        dense[start:stop] = block
    return dense


def _steps(count: int, step: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device) * step


def _awq_codes(words: Tensor) -> Tensor:
    shifts = (_steps(4, 4, words)[:, None] + _steps(2, 16, words)).flatten()
    return (words[:, :, None] >> shifts).bitwise_and_(15).flatten(1)


def _stream_codes(words: Tensor, bits: int) -> Tensor:
    """The fields of bit streams that run down the columns of `words`."""
    if bits == 3:
        # Three words hold four runs of eight codes. Each run is 24 bits, so it fits a word of its own.
        a, b, c = words.unflatten(0, (-1, 3)).unbind(1)
        words = torch.stack([a, (a >> 24 & 0xFF) | b << 8, (b >> 16 & 0xFFFF) | c << 16, c >> 8], 1).flatten(0, 1)
    shifts = _steps(8 if bits == 3 else 32 // bits, bits, words)
    return (words[:, None] >> shifts[:, None]).bitwise_and_(2**bits - 1).flatten(0, 1)


def _hqq_codes(words: Tensor, layout: Layout) -> Tensor:
    shifts = _steps(layout.codes_per_hqq_word, layout.bits, words).flip(0)
    codes = (words[:, None] >> shifts[:, None]).bitwise_and_(2**layout.bits - 1)
    return codes.flatten(0, 1)[: layout.out_features]
