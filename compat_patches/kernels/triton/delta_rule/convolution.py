"""The causal convolution of a prompt. A program takes a tile of one sequence.

    out[t, c] = silu(sum over tap of weight[c, tap] * x[t - TAPS + 1 + tap, c])        x is 0 before its first token
"""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..language.hopper import pdl_hand_over
from ..runtime.compiled import CompiledKernel
from ..runtime.launcher import device_for, kernel_variant
from ..runtime.memory import readable
from ..runtime.options import half_dtypes, launch_options
from ..runtime.registry import register
from ..runtime.trial import Trial
from . import reference

_BLOCK_T, _BLOCK_C = 16, 256


@triton.jit(do_not_specialize=["tokens"])
def convolution_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, tokens: tl.tensor, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    pdl_hand_over(USE_PDL, early=0)
    t = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    place, live = (tl.program_id(2).to(tl.int64) * tokens + t) * CHANNELS + channel, (t < tokens) & (channel < CHANNELS)
    total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for age in tl.static_range(TAPS):
        tap = tl.load(weight + channel * TAPS + (TAPS - 1 - age), mask=channel < CHANNELS, other=0.0).to(tl.float32)
        total += tap * tl.load(x + place - age * CHANNELS, mask=live & (t >= age), other=0.0).to(tl.float32)
    tl.store(out + place, total * tl.sigmoid(total), mask=live)


def convolved(x: Tensor, weight: Tensor) -> Tensor:
    """As `reference.convolved`."""
    tensors, device = (readable(x), readable(weight), x.new_empty(x.shape)), device_for(x.device)
    kernel = kernel_variant(convolution_kernel, tensors, _constexprs(x.shape[2], weight.shape[1], device.gpu))
    device.launch(kernel, _grid(x), tensors, (x.shape[1],))
    return tensors[2]


def _grid(x: Tensor) -> tuple[int, int, int]:
    return ceil_div(x.shape[1], _BLOCK_T), ceil_div(x.shape[2], _BLOCK_C), len(x)


def _constexprs(channels: int, taps: int, gpu: GpuInfo) -> dict[str, Any]:
    blocks = {"BLOCK_T": _BLOCK_T, "BLOCK_C": _BLOCK_C}
    return {"CHANNELS": channels, "TAPS": taps, **blocks, **launch_options(4, gpu.has_pdl)}


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    yield CompiledKernel(convolution_kernel, [half_dtypes(gpu)[-1]] * 3, _constexprs(1152, 4, gpu))


@register(convolution_kernel, _examples)
def _check(trial: Trial) -> None:
    x = trial.normal(2, _BLOCK_T + 3, trial.constexprs["CHANNELS"], dtype=trial.dtypes[0])
    weight = trial.normal(x.shape[2], trial.constexprs["TAPS"], dtype=trial.dtypes[1])
    out = trial.output(*x.shape, dtype=trial.dtypes[2])
    trial.launch(_grid(x), (x, weight, out), (x.shape[1],))
    trial.expect(out, reference.convolved(x.double(), weight.double()))
