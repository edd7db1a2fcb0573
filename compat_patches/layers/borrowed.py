"""The `forward` of a layer whose weight our kernels only borrow: see `is_borrowed`."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from ..engine.settings import active
from ..formats import FORMATS
from ..kernels import WeightSpec, triton
from ..kernels.device import GpuInfo, gpu_info
from .binding import packed_forward
from .functional import quantized_linear
from .tracing import is_compiling, is_jit_tracing
from .training import training_forward


def borrowed_forward(layer: Any, x: Tensor) -> Tensor | None:
    """In the dtype of x. None wherever Triton would not run it, so that the layer's own code does."""
    if type(x) is not Tensor or (dtype := layer.kernel_dtype(x.dtype)) is None:
        return None
    if is_compiling():
        forward = _compiled_forward
    elif is_jit_tracing() or not (x.is_cuda or isinstance(gpu_info(x.device), GpuInfo)):
        return None
    else:
        forward = training_forward if x.requires_grad else packed_forward
    if dtype is x.dtype:  # even a cast that does nothing takes a microsecond
        return forward(layer, x, type(layer).packed_weight)
    out = forward(layer, x.to(dtype), type(layer).packed_weight)
    return None if out is None else out.to(x.dtype)


def _compiled_forward(layer: Any, x: Tensor, weight_of: Any) -> Tensor | None:
    if (weight := weight_of(layer)) is None:
        return None
    layout, dtypes = weight.layout, tuple([tensor.dtype for tensor in weight.tensors.values()])
    sizes = tuple([operator.index(size) for size in layout.arguments()])  # `dynamic=True` may have made them symbols
    return quantized_linear(x, weight) if _runs_on_triton(layout.name, sizes, dtypes, x.dtype, x.device) else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _runs_on_triton(
    format: str, sizes: tuple[int, ...], dtypes: tuple[torch.dtype, ...], dtype: torch.dtype, device: torch.device
) -> bool:
    spec = WeightSpec(FORMATS[format](*sizes), False, False, dtypes, device)
    return triton.obstacle(spec, dtype, active.kernels) is None
