"""A packed model's dense layers, for one token. Those with one input take one launch, which overlaps the one before."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.triton.ops.dense import dense_token
from ...kernels.triton.runtime.memory import is_readable

FEWEST_WEIGHTS = 1 << 20  # that repay compiling a kernel


def dense_side_by_side(layers: Sequence[nn.Module], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """`otherwise` gives the same, and runs unless the layers are plain and alike, and the input is one token."""
    linears = [layer for layer in layers if type(layer) is nn.Linear]
    weights, biases = [each.weight for each in linears], [each.bias for each in linears if each.bias is not None]
    kinds = {(each.dtype, each.device) for each in (*weights, *biases)}
    is_plain = len(linears) == len(layers) and len(biases) in (0, len(layers)) and len(kinds) == 1
    if not (is_plain and sum(map(Tensor.numel, weights)) >= FEWEST_WEIGHTS):
        return otherwise

    def forward(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        is_token = x is not None and all((x.numel(), x.shape[-1]) == (each.shape[1],) * 2 for each in weights)
        if x is not None and is_token and {(x.dtype, x.device)} == kinds and not torch.is_autocast_enabled():
            return dense_token(x, weights, biases)
        return otherwise(*args, **kwargs)

    return forward if all(map(is_readable, (*weights, *biases))) else otherwise
