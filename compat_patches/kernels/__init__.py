"""Matrix products straight from packed weights, by whichever back end suits them. Knows no upstream library."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from ..engine.messages import latest_note
from . import cpu, reference, triton
from .device import GpuInfo, gpu_info
from .interface import BackEnd, LinearKernel, Unavailable, WeightSpec

__all__ = ["Choice", "LinearKernel", "WeightSpec", "choose_kernel", "describe_back_end"]

_BACK_ENDS: tuple[BackEnd, ...] = (cpu, triton, reference)  # the fastest first. The last one takes anything


class Choice(NamedTuple):
    kernel: LinearKernel
    declined: str  # why a faster back end does not run; empty if there is none


@functools.cache
def choose_kernel(spec: WeightSpec, dtype: torch.dtype, preference: str) -> Choice:
    """For inputs of this dtype. `preference` is the value of COMPAT_PATCHES_KERNELS."""
    reasons: list[str] = []
    for back_end in _BACK_ENDS:
        try:
            if (obstacle := back_end.obstacle(spec, dtype, preference)) is None:
                return Choice(back_end.linear_kernel(spec, dtype), "; ".join(filter(None, reasons)))
        except Unavailable as reason:
            obstacle = str(reason)
        reasons.append(obstacle)
    raise AssertionError(reasons)


def describe_back_end(preference: str) -> str:
    """For the report: what runs on this machine's first device, and why."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    gpu = triton.NOT_WANTED if preference == "torch" else gpu_info(device)
    if not isinstance(gpu, GpuInfo):
        has_operator = preference != "torch" and device.type == "cpu" and cpu.has_operator()
        return f"plain torch runs, because {gpu}" + "; our loader's 4-bit layers use its int4 operator" * has_operator
    if failure := triton.failure_on(device):
        return f"plain torch runs, because {failure}"
    if failure := latest_note(triton.failures.GLUON_TOPIC):
        return f"our Triton kernels run, but {failure}"
    if not gpu.has_tensor_cores(torch.float16):
        return "our Triton kernels run, without tensor cores, which this release of Triton does not use on this GPU"
    if not gpu.unpacks_in_registers:
        return "our Triton kernels run; they are faster with Triton 3.5 or later, on an Ampere GPU or a newer one"
    return "our Triton kernels run"
