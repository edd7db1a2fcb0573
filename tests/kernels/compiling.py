"""Compiles kernels for a card that is not there. That needs a process without the interpreter."""

import triton
from triton.backends.compiler import GPUTarget

from compat_patches.kernels.device import GpuInfo, triton_release


class Driver:
    """All that Triton asks of its driver until a kernel is loaded. It keeps kernels by device, so each card is one."""

    def __init__(self, sm):
        self.get_current_device = lambda: sm
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", sm, 32)


def card_of(sm):
    return GpuInfo(divmod(sm, 10), 100, triton_release())


def compile_for(sm, variant):
    triton.runtime.driver.set_active(Driver(sm))
    return variant.compile()
