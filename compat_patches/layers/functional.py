"""What `F.linear` does, from a packed weight of any format: with autograd, autocast, torch.compile and torch.fx."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from ..engine.settings import active
from ..formats import FORMATS, PackedWeight
from ..formats.sorted_gptq import in_current_order
from ..kernels import LinearKernel, WeightSpec, choose_kernel
from .tracing import is_eager


def quantized_linear(x: Tensor, weight: PackedWeight) -> Tensor:
    """x @ weight + bias in the dtype of x. Gradients flow to x and to the bias."""
    if isinstance(x, Proxy):
        return x.tracer.create_proxy("call_function", _flat_linear, (x, *_flatten(weight)), {})
    if is_autocast(x):  # upstream's layers return the input's dtype here, and models are written to expect that
        return quantized_linear(x.to(_autocast_dtype()), weight).float()
    if _needs_autograd(x, weight):
        bias, tensors, *description = _flatten(weight)
        return _Linear.apply(x, bias, *description, *tensors)  # type: ignore[no-any-return,no-untyped-call]
    if type(x) is Tensor and is_eager(x):
        return _kernel(weight, x.dtype).matmul(x, weight)
    return _ops.matmul(x, *_flatten(weight))  # type: ignore[no-any-return]


def dense_weight(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """The weight as a contiguous [K, N] tensor."""
    return _ops.dequantize(dtype, *_flatten(weight))  # type: ignore[no-any-return]


def needs_autograd_or_autocast(x: Tensor, weight: PackedWeight) -> bool:
    return _needs_autograd(x, weight) or is_autocast(x)


def _needs_autograd(x: Tensor, weight: PackedWeight) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or (weight.bias is not None and weight.bias.requires_grad))


def is_autocast(x: Tensor) -> bool:
    return x.dtype is torch.float32 and x.is_cuda and torch.is_autocast_enabled()


def _autocast_dtype() -> torch.dtype:
    if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4
        return torch.get_autocast_dtype("cuda")
    return torch.get_autocast_gpu_dtype()


def _kernel(weight: PackedWeight, dtype: torch.dtype) -> LinearKernel:
    """With no layer to hold a binding, each call checks its weight."""
    return choose_kernel(WeightSpec.of(weight), dtype, active.kernels).kernel


# An operator takes only tensors and plain values, so a weight is taken apart here, and only here.

_FLAT_WEIGHT = "Tensor? bias, Tensor[] tensors, str names, str format, int[] sizes"


def _flatten(weight: PackedWeight) -> tuple[Any, ...]:
    layout, tensors = weight.layout, weight.tensors
    return weight.bias, list(tensors.values()), " ".join(tensors), layout.name, layout.arguments()


def _unflatten(
    bias: Tensor | None, tensors: Sequence[Tensor], names: str, format: str, sizes: Sequence[int]
) -> PackedWeight:
    return PackedWeight(FORMATS[format](*sizes), dict(zip(names.split(), tensors)), bias)


def _flat_linear(x: Tensor, *flat: Any) -> Tensor:
    return quantized_linear(x, in_current_order(_unflatten(*flat)))


class _Linear(torch.autograd.Function):
    """Saves neither the input nor a dense weight: the backward pass unpacks again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, names: str, format: str, sizes: Any, *tensors: Tensor) -> Tensor:
        ctx.names, ctx.format, ctx.sizes = names, format, sizes
        ctx.save_for_backward(*tensors)
        return _ops.matmul(x, bias, list(tensors), names, format, sizes)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            dense = _ops.dequantize(grad.dtype, None, list(ctx.saved_tensors), ctx.names, ctx.format, ctx.sizes)
            grad_x = torch.nn.functional.linear(grad, dense)
        if ctx.needs_input_grad[1]:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.promote_types(grad.dtype, torch.float32))
        return grad_x, grad_bias, *[None] * (3 + len(ctx.names.split()))


# As custom operators, the kernels are opaque to torch.compile, and its graphs stay whole.


def _matmul(x: Tensor, *flat: Any) -> Tensor:
    weight = in_current_order(_unflatten(*flat))
    # torch.compile's CUDA graphs allow no allocation to outlive the call, not even while warming up.
    return _kernel(weight, x.dtype).matmul(x, weight, keep_scratch=False)


def _dequantize(dtype: torch.dtype, *flat: Any) -> Tensor:
    weight = in_current_order(_unflatten(*flat))
    return _kernel(weight, dtype).dequantize(weight).contiguous()


def _matmul_shape(x: Tensor, *flat: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], _unflatten(*flat).layout.out_features))


def _dequantize_shape(dtype: torch.dtype, *flat: Any) -> Tensor:
    weight = _unflatten(*flat)
    return weight.codes.new_empty(weight.layout.shape, dtype=dtype)


_library = torch.library.Library("compat_patches", "FRAGMENT")
_library.define(f"matmul(Tensor x, {_FLAT_WEIGHT}) -> Tensor")
_library.impl("matmul", _matmul, "CompositeExplicitAutograd")
_library.impl("matmul", _matmul_shape, "Meta")
_library.define(f"dequantize(ScalarType dtype, {_FLAT_WEIGHT}) -> Tensor")
_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
_library.impl("dequantize", _dequantize_shape, "Meta")
_ops = torch.ops.compat_patches
