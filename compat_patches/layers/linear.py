"""One quantized linear for every format: what `F.linear` does, from packed weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from ..kernels import dispatch
from ..kernels.layouts import Layout
from .tracing import is_eager


def quantized_linear(
    x: Tensor,
    layout: Layout,
    qweight: Tensor,
    scales: Tensor,
    zeros: Tensor,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """x @ weight + bias in the dtype of x. Gradients flow to x and to the bias."""
    if isinstance(x, Proxy):
        arguments = (x, layout, qweight, scales, zeros, g_idx, bias)
        return x.tracer.create_proxy("call_function", quantized_linear, arguments, {})
    if x.dtype is torch.float32 and x.is_cuda and torch.is_autocast_enabled():
        # Upstream's layers return the input's dtype here, and models are written to expect that.
        lowered = x.to(_autocast_dtype())
        return quantized_linear(lowered, layout, qweight, scales, zeros, g_idx, bias).float()
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _Linear.apply(x, bias, qweight, scales, zeros, g_idx, *layout)  # type: ignore[no-any-return,no-untyped-call]
    if type(x) is Tensor and is_eager(x):
        return dispatch.matmul(x, layout, qweight, scales, zeros, g_idx, bias)
    return _ops.matmul(x, bias, qweight, scales, zeros, g_idx, *layout)  # type: ignore[no-any-return]


def dense_weight(
    layout: Layout, qweight: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The weight as a contiguous [K, N] tensor."""
    return _ops.dequantize(dtype, qweight, scales, zeros, g_idx, *layout)  # type: ignore[no-any-return]


def _autocast_dtype() -> torch.dtype:
    if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4
        return torch.get_autocast_dtype("cuda")
    return torch.get_autocast_gpu_dtype()


class _Linear(torch.autograd.Function):
    """Saves neither the input nor a dense weight: the backward pass unpacks again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        qweight: Tensor,
        scales: Tensor,
        zeros: Tensor,
        g_idx: Tensor | None,
        *layout: Any,
    ) -> Tensor:
        ctx.save_for_backward(qweight, scales, zeros, g_idx)
        ctx.layout = layout
        return _ops.matmul(x, bias, qweight, scales, zeros, g_idx, *layout)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ _ops.dequantize(grad.dtype, *ctx.saved_tensors, *ctx.layout).T
        if ctx.needs_input_grad[1]:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.promote_types(grad.dtype, torch.float32))
        return (grad_x, grad_bias) + (None,) * (4 + len(ctx.layout))


# As custom operators, the kernels are opaque to torch.compile, and its graphs stay whole.


def _matmul(
    x: Tensor, bias: Tensor | None, qweight: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None, *layout: Any
) -> Tensor:
    # torch.compile's CUDA graphs allow no allocation to outlive the call, not even while warming up.
    return dispatch.matmul(x, Layout(*layout), qweight, scales, zeros, g_idx, bias, keep_scratch=False)


def _dequantize(
    dtype: torch.dtype, qweight: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None, *layout: Any
) -> Tensor:
    return dispatch.dequantize(Layout(*layout), qweight, scales, zeros, g_idx, dtype).contiguous()


def _matmul_shape(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], Layout(*rest[5:]).out_features))


def _dequantize_shape(dtype: torch.dtype, qweight: Tensor, *rest: Any) -> Tensor:
    layout = Layout(*rest[3:])
    return qweight.new_empty((layout.in_features, layout.out_features), dtype=dtype)


_WEIGHT = (
    "Tensor qweight, Tensor scales, Tensor zeros, Tensor? g_idx, "
    "str format, int bits, int in_features, int out_features, int group_size, int zero_offset"
)
_library = torch.library.Library("compat_patches", "FRAGMENT")
_library.define(f"matmul(Tensor x, Tensor? bias, {_WEIGHT}) -> Tensor")
_library.impl("matmul", _matmul, "CompositeExplicitAutograd")
_library.impl("matmul", _matmul_shape, "Meta")
_library.define(f"dequantize(ScalarType dtype, {_WEIGHT}) -> Tensor")
_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
_library.impl("dequantize", _dequantize_shape, "Meta")
_ops = torch.ops.compat_patches
