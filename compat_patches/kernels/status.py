"""For the report: what runs on this machine's first device, and why."""

from __future__ import annotations

from typing import NamedTuple

import torch

from . import cpu, triton
from .device import GpuInfo, gpu_info
from .triton.runtime import failures


class BackEndStatus(NamedTuple):
    gpu: GpuInfo | None  # where our Triton kernels run
    obstacle: str = ""  # why they do not
    has_int4_operator: bool = False  # on the CPU
    dropped: tuple[failures.Failure, ...] = ()

    def __str__(self) -> str:
        if self.gpu is None:
            operator = "; our loader's 4-bit layers use its 4-bit operators" * self.has_int4_operator
            return f"plain torch runs, because {self.obstacle}{operator}"
        if self.dropped:
            return "our Triton kernels run, but " + "; ".join(map(str, self.dropped))
        if not self.gpu.has_tensor_cores(torch.float16):
            return "our Triton kernels run, without tensor cores, which this release of Triton does not use on this GPU"
        if not self.gpu.unpacks_in_registers:
            return "our Triton kernels run; they are faster with Triton 3.5 or later, on an Ampere GPU or a newer one"
        return "our Triton kernels run"


def back_end_status(preference: str) -> BackEndStatus:
    """`preference` is the value of COMPAT_PATCHES_KERNELS."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    gpu = triton.NOT_WANTED if preference == "torch" else gpu_info(device)
    if not isinstance(gpu, GpuInfo):
        return BackEndStatus(None, gpu, preference != "torch" and device.type == "cpu" and cpu.has_operator())
    if failure := triton.build_failure(device):
        return BackEndStatus(None, failure)
    return BackEndStatus(gpu, dropped=tuple(failures.recorded[device]))


def describe_back_end(preference: str) -> str:
    return str(back_end_status(preference))
