"""What the kernels of this folder compute, in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor, nn

L2_EPS = 1e-6


def convolved(x: Tensor, weight: Tensor) -> Tensor:
    """silu of each channel's causal convolution. x is [sequences, tokens, channels], and weight [channels, taps]."""
    windows = nn.functional.pad(x, (0, 0, weight.shape[1] - 1, 0)).unfold(1, weight.shape[1], 1)
    return nn.functional.silu((windows * weight).sum(-1))


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the last state. Inputs are [sequences, tokens, heads, ...], and state [sequences, heads, dk, dv].

    q and k, which may have fewer heads, are brought to unit length. Then for each token

        state = exp(g) * state
        state = state + outer(k, beta * (v - k @ state))
        out   = q @ state / sqrt(dk)
    """
    q, k = (x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))
    outputs = []
    for t in range(v.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        state = state + k[:, t] * (beta[:, t, :, None] * (v[:, t] - (k[:, t] * state).sum(-2)))[..., None, :]
        outputs.append((q[:, t] * state).sum(-2) * state.shape[-2] ** -0.5)
    return torch.stack(outputs, 1), state
