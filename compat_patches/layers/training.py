"""The forward and backward pass of a frozen packed layer, in as little Python as they can take.

A step of a few hundred tokens waits for the host, where a dense layer's autograd runs in C++.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..formats import PackedWeight
from ..kernels.interface import CachedLaunch, LinearKernel
from .binding import BINDING, Binding, bind
from .functional import is_autocast, quantized_linear
from .tracing import is_jit_tracing


def training_forward(layer: nn.Module, x: Tensor, weight: PackedWeight) -> Tensor:
    """For an input that needs a gradient, and a layer whose tensors stay where they are until the backward pass."""
    is_traced = is_jit_tracing() or torch._C._are_functorch_transforms_active()
    if is_traced or is_autocast(x) or (weight.bias is not None and weight.bias.requires_grad):
        return quantized_linear(x, weight)
    binding: Binding | None = layer.__dict__.get(BINDING)
    if binding is None or not binding.is_current():
        binding = bind(layer, weight)
    key, last = (x.shape, x.dtype, x.get_device()), binding.training_launch
    if last is None or last[0] != key:
        kernel = binding.kernel(x.dtype)
        is_worth_keeping = x.dim() > 2  # an expert's input is a matrix whose height keeps changing
        last = binding.training_launch = key, kernel, kernel.cached_launch(x, weight) if is_worth_keeping else None
    return _apply(x, weight, last[1], last[2])  # type: ignore[no-any-return,no-untyped-call]


class _FrozenLinear(torch.autograd.Function):
    """Saves neither the input nor a dense weight: the backward pass unpacks again.

    The packed tensors do not go through `save_for_backward`, where checkpointing would run a Python hook for each.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: PackedWeight, kernel: LinearKernel, launch: CachedLaunch | None) -> Tensor:
        ctx.weight, ctx.kernel = weight, kernel
        out = launch(x) if launch else None
        return kernel.matmul(x, weight) if out is None else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return linear(grad, ctx.kernel.dequantize(ctx.weight)), None, None, None


# `Function.apply` wraps this in Python that only functorch needs.
_apply = super(torch.autograd.Function, _FrozenLinear).apply
