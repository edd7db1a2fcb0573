"""RMSNorm, with the residual sum before it. A program takes one row.

    total[row, :N] = x[row] + delta[row]                                    if has_delta, else total = x
    out[row, :N]   = total / sqrt(mean(total ** 2) + EPS) * (OFFSET + weight)
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...device import GpuInfo
from ..language.hopper import pdl_hand_over
from ..runtime.compiled import CompiledKernel
from ..runtime.launcher import device_for, kernel_variant
from ..runtime.memory import readable
from ..runtime.options import half_dtypes, launch_options, power_of_two
from ..runtime.registry import register
from ..runtime.trial import Trial


@triton.jit(do_not_specialize=["has_delta", "early"])
def rms_norm_kernel(
    x: tl.tensor, delta: tl.tensor, weight: tl.tensor, total: tl.tensor, out: tl.tensor, has_delta: tl.tensor,
    early: tl.tensor, N: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr, BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK_N)
    place, live = tl.program_id(0).to(tl.int64) * N + column, column < N
    gain = tl.load(weight + column, mask=live, other=0.0)
    pdl_hand_over(USE_PDL, early)
    gain = gain.to(tl.float32) + OFFSET
    values = tl.load(x + place, mask=live, other=0.0).to(tl.float32)
    values += tl.load(delta + place, mask=live & (has_delta != 0), other=0.0).to(tl.float32)
    rounded = values.to(x.dtype.element_ty)
    tl.store(total + place, rounded, mask=live & (has_delta != 0))
    values = rounded.to(tl.float32)
    tl.store(out + place, values * tl.rsqrt(tl.sum(values * values) / N + EPS) * gain, mask=live)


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

    def _run(self, x: Tensor, delta: "Tensor | None") -> tuple[Tensor, Tensor]:
        width, out = len(self.weight), x.new_empty(x.shape)
        total = x if delta is None else x.new_empty(x.shape)
        tensors = (x, x if delta is None else delta, readable(self.weight), total, out)
        device = device_for(x.device)
        kernel = kernel_variant(rms_norm_kernel, tensors, norm_constexprs(width, self.eps, self.offset, device.gpu))
        device.launch(kernel, (x.numel() // width, 1, 1), tensors, (int(delta is not None), device.hands_over_early))
        return total, out


def norm_constexprs(width: int, eps: float, offset: float, gpu: GpuInfo) -> dict[str, object]:
    block = power_of_two(width)
    warps = min(max(block // 256, 1), 16)  # a thread takes 16 bytes, so the row arrives in one round of loads
    return {"N": width, "EPS": eps, "OFFSET": offset, "BLOCK_N": block, **launch_options(warps, gpu.has_pdl)}


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    for dtype, (width, offset) in zip(half_dtypes(gpu), ((4096, 0.0), (2304, 1.0))):
        yield CompiledKernel(rms_norm_kernel, [dtype] * 5, norm_constexprs(width, 1e-6, offset, gpu))


@register(rms_norm_kernel, _examples)
def _check(trial: Trial) -> None:
    width, eps, offset = (trial.constexprs[name] for name in ("N", "EPS", "OFFSET"))
    for has_delta in (0, 1):
        x, delta = (trial.normal(3, width, dtype=dtype) for dtype in trial.dtypes[:2])
        weight = trial.normal(width, dtype=trial.dtypes[2])
        total, out = (trial.output(3, width, dtype=dtype) for dtype in trial.dtypes[3:])
        trial.launch((3, 1, 1), (x, delta, weight, total, out), (has_delta, 1))
        exact = x.double() + delta.double() * has_delta
        trial.expect(total, exact if has_delta else exact * torch.nan)
        trial.expect(out, exact * (exact.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.double() + offset))
