"""The forward and backward pass of a frozen packed layer, in as little Python as they can take.

A step of a few hundred tokens waits for the host, where a dense layer's autograd runs in C++.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..formats import PackedWeight
from ..torch_internals import is_in_functorch
from .binding import BINDING, Binding, TrainingLaunches, WeightOf, for_a_call
from .functional import is_autocast, quantized_linear
from .tracing import is_jit_tracing


def training_forward(layer: nn.Module, x: Tensor, weight_of: WeightOf) -> Tensor | None:
    """As `packed_forward`, for an input that needs a gradient. The tensors must last until the backward pass."""
    if is_jit_tracing() or is_in_functorch():
        return None if (traced := weight_of(layer)) is None else quantized_linear(x, traced)
    binding: Binding | None = layer.__dict__.get(BINDING)
    found = for_a_call(layer, binding if binding is not None and binding.is_current() else None, weight_of)
    if found is None or not found[0].takes(x.dtype):
        return None
    binding, weight = found
    # A binding that the layer did not keep lasts for one call, as when the weight is made from other buffers.
    is_kept = layer.__dict__.get(BINDING) is binding
    if not is_kept or is_autocast(x) or (weight.bias is not None and weight.bias.requires_grad):
        return quantized_linear(x, weight)
    kind, last = (x.shape, x.dtype, x.get_device()), binding.training_launches
    if last is None or last.input != kind:
        kernel, matmul, dequantize = binding.kernel(x.dtype), None, None
        if x.dim() > 2:  # an expert's input is a matrix whose height keeps changing
            matmul, dequantize = kernel.cached_launch(x, weight), kernel.cached_dequantize(weight)
        last = binding.training_launches = TrainingLaunches(kind, kernel, matmul, dequantize)
    return _apply(x, (binding, last, weight))  # type: ignore[no-any-return,no-untyped-call]


class _FrozenLinear(torch.autograd.Function):
    """Saves neither the input nor a dense weight: the backward pass unpacks again.

    The packed tensors do not go through `save_for_backward`, where checkpointing would run a Python hook for each.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, held: tuple[Binding, TrainingLaunches, PackedWeight]) -> Tensor:
        _, launches, weight = ctx.held = held
        out = launches.matmul(x) if launches.matmul else None
        return launches.kernel.matmul(x, weight) if out is None else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        binding, launches, weight = ctx.held
        dense = launches.dequantize() if launches.dequantize and binding.snapshot.is_current() else None
        return linear(grad, launches.kernel.dequantize(weight) if dense is None else dense), None


# `Function.apply` wraps this in Python that only functorch needs.
_apply = super(torch.autograd.Function, _FrozenLinear).apply
