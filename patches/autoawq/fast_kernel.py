"""Runs AutoAWQ's GEMM layout on our kernels.

Swapping the two launchers is not enough: the cast to fp16 and the faults of 1-D input and of the
backward pass are in the layer and in its autograd function.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch import Tensor

from compat_patches.editor import Editor, Function
from compat_patches.formats import AwqLayout, PackedWeight
from compat_patches.layers.binding import packed_forward
from compat_patches.layers.functional import dense_weight, quantized_linear

from .._shared.kernel_choice import get_buffer, left_to_extension, offer_kernels


def replace_layer(module: ModuleType, editor: Editor) -> None:
    offer_kernels(editor)
    extension_keeps = left_to_extension(editor, getattr(module, "awq_ext", None) is not None)

    def packed_weight(self: Any) -> PackedWeight | None:
        return None if extension_keeps(get_buffer(self, "qweight")) else weight_of_layer(self)

    def layer_forward(original: Function) -> Function:
        def forward(self: Any, x: Tensor) -> Any:
            out = packed_forward(self, x, packed_weight)
            return original(self, x) if out is None else out

        return forward

    def function_apply(original: Function) -> Function:
        def apply(cls: Any, x: Tensor, qweight: Tensor, qzeros: Tensor, scales: Tensor, *rest: Any) -> Any:
            if extension_keeps(qweight):
                return original(cls, x, qweight, qzeros, scales, *rest)
            bias = rest[2] if len(rest) > 2 else None  # after w_bit and group_size
            out = quantized_linear(x, _weight_of(qweight, scales, qzeros, bias))
            return out.unsqueeze(0) if out.dim() == 2 else out  # as upstream does

        return apply

    editor.wrap("WQLinear_GEMM.forward", layer_forward, ("self", "x"))
    editor.add("WQLinear_GEMM.packed_weight", packed_weight)
    editor.wrap("WQLinearMMFunction.apply", function_apply)


def replace_launchers(module: ModuleType, editor: Editor) -> None:
    """Both accept and ignore upstream's tile and split arguments."""
    offer_kernels(editor)

    def gemm(input: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, *_: int, **__: int) -> Tensor:
        return quantized_linear(input, _weight_of(qweight, scales, qzeros))

    def dequantize(qweight: Tensor, scales: Tensor, zeros: Tensor, *_: int, **__: int) -> Tensor:
        return dense_weight(_weight_of(qweight, scales, zeros), scales.dtype)

    editor.wrap("awq_gemm_triton", lambda _: gemm, ("input", "qweight", "scales", "qzeros"))
    editor.wrap("awq_dequantize_triton", lambda _: dequantize, ("qweight", "scales", "zeros"))


def weight_of_layer(layer: Any) -> PackedWeight:
    layout = AwqLayout(layer.w_bit, layer.in_features, layer.out_features, layer.group_size)
    tensors = {field: get_buffer(layer, name) for field, name in layout.tensor_names.items()}
    return PackedWeight(layout, tensors, layer.bias)


def _weight_of(qweight: Tensor, scales: Tensor, qzeros: Tensor, bias: Tensor | None = None) -> PackedWeight:
    if qweight.dim() != 2 or scales.dim() != 2 or not len(scales) or len(qweight) % len(scales):
        raise ValueError(
            f"qweight of shape {tuple(qweight.shape)} and scales of shape {tuple(scales.shape)} "
            "are not [K, N/8] and [K/group_size, N]"
        )
    layout = AwqLayout(4, qweight.shape[0], qweight.shape[1] * 8, qweight.shape[0] // scales.shape[0])
    return PackedWeight(layout, {"qweight": qweight, "scales": scales, "zeros": qzeros}, bias)
