"""What Gluon has renamed between the releases that run these kernels."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from .....device import triton_release

_release = triton_release() or ()

barrier = gl.barrier if _release >= (3, 7) else gl.thread_barrier
copy = async_copy.async_load if _release >= (3, 8) else async_copy.async_copy_global_to_shared
copy_by_engine = tma.async_load if _release >= (3, 8) else tma.async_copy_global_to_shared
