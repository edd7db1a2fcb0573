"""RMSNorm in one launch, with or without a residual sum before it."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..device import GpuInfo
from .constexprs import launch_options, power_of_two
from .jit.norm import rms_norm_kernel
from .launcher import device_for, kernel_variant
from .memory import readable


class RmsNorm(NamedTuple):
    """x / sqrt(mean(x ** 2) + eps) * (offset + weight), over the last axis. Gemma's offset is 1, and Llama's 0."""

    weight: Tensor
    eps: float
    offset: float

    def __call__(self, x: Tensor) -> Tensor:
        return self._run(readable(x), None)[1]

    def of_sum(self, x: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        """x + delta, and its norm."""
        return self._run(readable(x), readable(delta))

    def _run(self, x: Tensor, delta: Tensor | None) -> tuple[Tensor, Tensor]:
        width, out = len(self.weight), x.new_empty(x.shape)
        total = x if delta is None else x.new_empty(x.shape)
        tensors = (x, x if delta is None else delta, readable(self.weight), total, out)
        device = device_for(x.device)
        kernel = kernel_variant(rms_norm_kernel, tensors, norm_constexprs(width, self.eps, self.offset, device.gpu))
        device.launch(kernel, (x.numel() // width, 1, 1), tensors, (int(delta is not None),))
        return total, out


def norm_constexprs(width: int, eps: float, offset: float, gpu: GpuInfo) -> dict[str, object]:
    block = power_of_two(width)
    warps = min(max(block // 256, 1), 16)  # a thread takes 16 bytes, so the row arrives in one round of loads
    return {"N": width, "EPS": eps, "OFFSET": offset, "BLOCK_N": block, **launch_options(warps, gpu.has_pdl)}
