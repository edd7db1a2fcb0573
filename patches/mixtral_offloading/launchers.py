"""Our kernels under the signatures of mixtral-offloading's launchers."""

from __future__ import annotations

from torch import Tensor

from compat_patches.editor import Function
from compat_patches.formats import HqqLayout, PackedWeight
from compat_patches.layers.functional import quantized_linear


def launcher_for(bits: int, original: Function) -> Function:
    def with_width(
        groupsize: int, a: Tensor, qweight: Tensor, scales: Tensor, zeros: Tensor, N: int, bias: Tensor | None = None
    ) -> Tensor:
        if type(qweight) is not Tensor:  # its PackedTensor subclass slows every access, and would spread to the output
            qweight = qweight.as_subclass(Tensor)
        layout, bias = HqqLayout(bits, qweight.shape[-1], N, groupsize), None if bias is None else bias.flatten()
        return quantized_linear(a, PackedWeight(layout, {"qweight": qweight, "scales": scales, "zeros": zeros}, bias))

    def width_from_weight(
        groupsize: int, a: Tensor, qweight: Tensor, scales: Tensor, zeros: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return with_width(groupsize, a, qweight, scales, zeros, qweight.shape[0] * 8 // bits, bias)

    return with_width if bits == 3 else width_from_weight
