"""The forward and backward pass of a frozen packed layer, in as little Python as they can take.

A step of a few hundred tokens waits for the host, where a dense layer's autograd runs in C++.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..formats import PackedWeight
from .binding import BINDING, Binding, TrainingLaunches, bind
from .functional import is_autocast, quantized_linear
from .tracing import is_jit_tracing


def training_forward(layer: nn.Module, x: Tensor, weight_of: Callable[[Any], PackedWeight]) -> Tensor:
    """For an input that needs a gradient, and a layer whose buffers stay where they are until the backward pass."""
    if is_jit_tracing() or torch._C._are_functorch_transforms_active() or is_autocast(x):
        return quantized_linear(x, weight_of(layer))
    binding: Binding | None = layer.__dict__.get(BINDING)
    if binding is None or not binding.is_current():
        binding = bind(layer, weight := weight_of(layer))
        if layer.__dict__[BINDING] is None:  # it lasts for one call, as when the weight is made from other buffers
            return quantized_linear(x, weight)
    buffers: dict[str, Any] = layer._buffers.copy()  # keeps them alive, and is far quicker to make than a weight
    if binding.spec.has_bias and buffers["bias"].requires_grad:
        return quantized_linear(x, weight_of(layer))
    kind, last = (x.shape, x.dtype, x.get_device()), binding.training_launches
    if last is None or last.input != kind:
        kernel, matmul, dequantize = binding.kernel(x.dtype), None, None
        if x.dim() > 2:  # an expert's input is a matrix whose height keeps changing
            weight = weight_of(layer)
            matmul, dequantize = kernel.cached_launch(x, weight), kernel.cached_dequantize(weight)
        last = binding.training_launches = TrainingLaunches(kind, kernel, matmul, dequantize)
    return _apply(x, (binding, last, buffers))  # type: ignore[no-any-return,no-untyped-call]


class _FrozenLinear(torch.autograd.Function):
    """Saves neither the input nor a dense weight: the backward pass unpacks again.

    The packed tensors do not go through `save_for_backward`, where checkpointing would run a Python hook for each.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, held: tuple[Binding, TrainingLaunches, dict[str, Any]]) -> Tensor:
        binding, launches, buffers = ctx.held = held
        out = launches.matmul(x) if launches.matmul else None
        return launches.kernel.matmul(x, _weight(binding, buffers)) if out is None else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        binding, launches, buffers = ctx.held
        dense = launches.dequantize() if launches.dequantize and binding.snapshot.is_current() else None
        return linear(grad, launches.kernel.dequantize(_weight(binding, buffers)) if dense is None else dense), None


def _weight(binding: Binding, buffers: dict[str, Any]) -> PackedWeight:
    layout = binding.spec.layout
    tensors = {field: buffers[name] for field, name in layout.tensor_names.items()}
    return PackedWeight(layout, **tensors, bias=buffers["bias"] if binding.spec.has_bias else None)


# `Function.apply` wraps this in Python that only functorch needs.
_apply = super(torch.autograd.Function, _FrozenLinear).apply
