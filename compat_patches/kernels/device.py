"""Whether Triton can run on a device, and what the choice of tiles needs to know about it."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

import torch

GLUON_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))  # it is still changing, so only those that were tested


class GpuInfo(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    triton: tuple[int, int]
    interpreted: bool = False
    name: str = ""

    @property
    def needs_self_check(self) -> bool:
        """The interpreter has no compiler to distrust, and would take seconds for each check."""
        return not self.interpreted

    @property
    def unpacks_in_registers(self) -> bool:
        """Whether this Triton can take a tile from its words to this GPU's tensor cores within registers."""
        return self.capability >= (8, 0) and self.triton >= (3, 5)

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Whether Triton's products use them. It dropped a V100's in release 3.2, and a T4's in 3.3."""
        kept_until = (3, 2) if self.capability >= (7, 5) else (3, 1)
        return self.capability >= (8, 0) or (dtype is torch.float16 and self.triton <= kept_until)

    @property
    def converts_bfloat16(self) -> bool:
        """Before Ampere a GPU has no instruction for that, and older releases of Triton know no other way."""
        return self.capability >= (8, 0) or self.triton >= (3, 4)

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel may begin while the one before it ends: programmatic dependent launch."""
        return self.capability[0] == 9 and self.unpacks_in_registers

    @property
    def has_preloaded_loop(self) -> bool:
        """The interpreter would take seconds for each product."""
        return self.unpacks_in_registers and not self.interpreted

    @property
    def has_pipelined_kernel(self) -> bool:
        """Blackwell's consumer GPUs have Ampere's tensor-core instructions, and get that kernel."""
        return self.capability[0] in (8, 9, 12) and self.triton in GLUON_RELEASES and not self.interpreted

    def shared_bytes(self, programs: int) -> int:
        """The shared memory that each program may take, if so many are to fit on one multiprocessor."""
        is_roomy = self.capability[0] in (9, 10, 11)
        kilobytes = {(7, 0): 96, (7, 5): 64, (8, 0): 164, (8, 7): 164}.get(self.capability, 228 if is_roomy else 100)
        return (kilobytes << 10) // programs - (1024 if self.capability >= (8, 0) else 0)  # CUDA keeps that for itself

    def resident(self, shared_bytes: int, most: int) -> int:
        """How many programs that take so much shared memory fit on one multiprocessor."""
        return next(count for count in range(most, 0, -1) if self.shared_bytes(count) >= shared_bytes)


@functools.cache
def triton_release() -> tuple[int, int] | None:
    try:
        import triton
    except ImportError:
        return None
    major, minor = triton.__version__.split(".")[:2]
    return int(major), int(minor)


@functools.cache
def gpu_info(device: torch.device) -> GpuInfo | str:
    """The GPU, or the reason why our Triton kernels cannot run on this device."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1" and device.type == "cpu"
    if not interpreted and (device.type != "cuda" or torch.version.hip):
        return "the Triton kernels need an NVIDIA GPU"
    release = triton_release()
    if release is None:
        return "Triton is not installed"
    if release < (3, 0):
        return "Triton is older than 3.0"
    if interpreted:
        return GpuInfo((8, 0), 4, release, interpreted=True)
    properties = torch.cuda.get_device_properties(device)
    if properties.major < 7:
        return f"Triton does not support the {properties.name}"
    capability = (properties.major, properties.minor)
    return GpuInfo(capability, properties.multi_processor_count, release, name=properties.name)
