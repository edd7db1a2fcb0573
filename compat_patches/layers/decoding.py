"""Repeats a layer's last small launch. Decoding is bound by the host, and calls each layer with one shape throughout.

The usual way to the kernel works out the layout, the checks and the launch anew. Here they are kept, for as long as
the input looks the same and the layer's tensors live and stay where they are.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels import dispatch
from ..kernels.layouts import Packed
from .linear import quantized_linear
from .tracing import is_compiling, is_eager

_MOST_ROWS = 64
_is_tracing = torch._C._get_tracing_state


class _Last(NamedTuple):
    state: list[Any]
    launch: Callable[[Tensor], Tensor | None]
    watchers: list[Any]


_last: dict[int, _Last] = {}  # by the layer's id


def repeated(layer: nn.Module, x: Tensor) -> Tensor | None:
    """The layer's output, or None if this call differs from the last that `remembered` served."""
    if is_compiling() or type(x) is not Tensor or _is_tracing():
        return None
    last = _last.get(id(layer))
    return last[1](x) if last is not None and last[0] == _state(layer, x) else None


def remembered(layer: nn.Module, x: Tensor, packed: Packed) -> Tensor:
    """`quantized_linear`, for a layer whose `packed` depends on nothing but its buffers."""
    out = quantized_linear(x, *packed)
    if is_eager(x) and _is_decoding(x) and not out.requires_grad:
        tensors = [tensor for tensor in packed[1:] if tensor is not None]
        held, key, forget = set(map(id, layer._buffers.values())), id(layer), _last.pop
        if all(id(tensor) in held and not tensor.requires_grad for tensor in tensors) and (
            launch := dispatch.prepared_matmul(x, *packed)
        ):
            watchers = [weakref.ref(mortal, lambda _: forget(key, None)) for mortal in (layer, *tensors)]
            _last[key] = _Last(_state(layer, x), launch, watchers)
    return out


def _is_decoding(x: Tensor) -> bool:
    """A loop over experts passes a matrix whose height keeps changing."""
    rows = x.shape[:-1].numel()
    return type(x) is Tensor and not x.requires_grad and (rows == 1 or (x.dim() > 2 and rows <= _MOST_ROWS))


def _state(layer: nn.Module, x: Tensor) -> list[Any]:
    held = layer._buffers
    g_idx = held.get("g_idx")
    state = [x.shape, x.dtype, x.get_device(), x.requires_grad, dispatch.generation]
    state.append(layer.__dict__.get("bias", x) is None)  # upstream's layers have no buffer for a bias that is absent
    state.append(None if g_idx is None or g_idx.is_inference() else g_idx._version)
    for tensor in held.values():
        state.append(None if tensor is None else tensor.data_ptr())
    return state
