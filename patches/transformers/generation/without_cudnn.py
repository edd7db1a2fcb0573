"""Keeps cuDNN's attention out of a packed model's `generate`, wherever another fused kernel of torch's can run.

On recent cards torch prefers cuDNN, which builds a plan for each new length: 56 ms on an H100, and 0.8 s with a padding
mask. torch's own switch holds for the whole process, and would change the results of other threads' models.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from compat_patches.decoding.agreement import ForcedRouting, OtherRounding
from compat_patches.layers.tracing import is_compiling
from compat_patches.torch_internals import active_modes, attention_back_end, scaled_dot_product_attention

from ..._shared.scoped import setting, substituted

_MOST_SCORES = 8192**2  # for one head. Beyond, cuDNN's faster kernel repays its plan
_BIAS_ALIGNMENT = 16  # elements in a row, as the memory-efficient kernel needs
_is_generating = ContextVar("is_generating", default=False)


@contextmanager
def without_cudnn_sdpa() -> Iterator[None]:
    """Acts on the calling thread only. Another library's replacement of torch's function is left in place."""
    is_free = nn.functional.scaled_dot_product_attention in (scaled_dot_product_attention, _attention)
    replacement = {"scaled_dot_product_attention": _attention} if is_free and _would_plan() else {}
    with substituted(nn.functional, **replacement), setting(_is_generating, True):
        yield


def _would_plan() -> bool:
    """Before release 2.5, torch never chooses cuDNN by itself."""
    return torch.cuda.is_initialized() and torch.__version__ >= "2.5"


def _attention(*args: Any, **kwargs: Any) -> Any:
    out = _instead_of_cudnn(*args, **kwargs) if not is_compiling() and _is_generating.get() else None
    return scaled_dot_product_attention(*args, **kwargs) if out is None else out


def _instead_of_cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None where torch's own choice stands."""
    tensors = (query, key, value)
    is_watched = any(not isinstance(mode, (ForcedRouting, OtherRounding)) for mode in active_modes())
    if is_watched or set(map(type, tensors)) != {Tensor} or torch.is_autocast_enabled() or torch.is_grad_enabled():
        return None
    if dropout_p or not query.is_cuda or query.shape[-2] * key.shape[-2] > _MOST_SCORES or query.shape[-1] % 8:
        return None
    choice = attention_back_end(*tensors, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
    if choice != nn.attention.SDPBackend.CUDNN_ATTENTION.value:
        return None
    backends, aten = torch.backends.cuda, torch.ops.aten
    call = backends.SDPAParams(*tensors, attn_mask, 0.0, is_causal, enable_gqa)
    out: Tensor | None = None
    if backends.can_use_flash_attention(call):
        out, *_ = aten._scaled_dot_product_flash_attention(*tensors, 0.0, is_causal, scale=scale)
    elif backends.can_use_efficient_attention(call):
        bias = None if attn_mask is None else _as_bias(attn_mask, query, key.shape[-2])
        out, *_ = aten._scaled_dot_product_efficient_attention(*tensors, bias, False, 0.0, is_causal, scale=scale)
    return out


def _as_bias(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """What is added to the scores, as [sequences, heads, queries, keys]."""
    bias = query.new_zeros(*mask.shape[:-1], keys + -keys % _BIAS_ALIGNMENT)[..., :keys]
    filled = bias.masked_fill_(~mask, -torch.inf) if mask.dtype is torch.bool else bias.copy_(mask)
    return filled.expand(*query.shape[:-1], keys)
