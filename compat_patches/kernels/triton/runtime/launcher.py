"""Compiles a kernel ahead of its first use and launches it with little host time.

Decoding is bound by the host, and `kernel[grid](...)` spends most of its time choosing among
compiled variants. Where a test covers Triton's private C launcher, we call that with raw addresses.
"""

from __future__ import annotations

import contextvars
import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from ...device import GpuInfo, gpu_info

_PRIVATE_LAUNCHERS = ((3, 1), (3, 6), (3, 7), (3, 8), (3, 9))
LARGEST_KEPT_SCRATCH = 5 << 20  # floats: enough for every launch of jit/pipelined on an H100

Launcher = Callable[[tuple[int, ...], tuple[Any, ...]], None]  # of the grid and stream, and the kernel's arguments

_kept_scratch: dict[tuple[int, int], Tensor] = {}
_variants: dict[tuple[Any, ...], CompiledKernel] = {}


class CompiledKernel:
    """One variant of a kernel on one device."""

    def __init__(self, kernel: Any, pointer_types: Sequence[torch.dtype], constexprs: dict[str, Any]) -> None:
        self._kernel, self._pointer_types = kernel, pointer_types
        self._constexprs = {"enable_fp_fusion": True, **constexprs}  # Triton 3.9 warns that this default will change
        self._run: Launcher | None = None
        self.is_loaded = False

    def compile(self) -> Any:
        return self._kernel.warmup(*self._samples(), grid=(1,), **self._constexprs)

    def load(self, gpu: GpuInfo) -> None:
        self._run = self._launcher(self.compile(), gpu)
        self.is_loaded = True

    def launch(
        self, grid: tuple[int, int, int], stream: int, tensors: Sequence[Tensor], numbers: Sequence[float]
    ) -> None:
        """The device of the tensors must be current, and each must be aligned to 16 bytes."""
        if self._run is None:
            self._launch_publicly(grid, tensors, numbers)
        else:
            self._run((*grid, stream), (*map(Tensor.data_ptr, tensors), *numbers))

    def bound(
        self, grid: tuple[int, int, int], stream: int, tensors: Sequence[Tensor], numbers: Sequence[float]
    ) -> Callable[[int, int], None] | None:
        """A launch that takes only the addresses of the first two tensors. It keeps the addresses of the other ones."""
        run, place, rest = self._run, (*grid, stream), (*map(Tensor.data_ptr, tensors), *numbers)
        return None if run is None else lambda first, second: run(place, (first, second, *rest))

    def _samples(self) -> list[Any]:
        """Stand-ins for the run-time arguments."""
        numbers = [name for name in self._kernel.arg_names[len(self._pointer_types) :] if name not in self._constexprs]
        return [*self._pointer_types, *[0] * len(numbers)]

    def _constants(self) -> tuple[Any, ...]:
        return tuple(self._constexprs[name] for name in self._kernel.arg_names if name in self._constexprs)

    def _launcher(self, compiled: Any, gpu: GpuInfo) -> Launcher | None:
        # Reading `run` builds the launcher and loads the binary. So whatever can fail does so here, and not in a call.
        return private_launcher(compiled, getattr(compiled.run, "launch", None), gpu.triton, self._constants())

    def _launch_publicly(self, grid: tuple[int, int, int], tensors: Sequence[Tensor], numbers: Sequence[Any]) -> None:
        self._kernel[grid](*tensors, *numbers, **self._constexprs)


def kernel_variant(kernel: Any, tensors: Sequence[Tensor], constexprs: dict[str, Any]) -> CompiledKernel:
    """The variant for these tensors' device and dtypes. Looking it up is too slow for anything but a capture."""
    key = (kernel.fn, tensors[0].device, *(tensor.dtype for tensor in tensors), *constexprs.items())
    if key not in _variants:
        _variants[key] = CompiledKernel(kernel, [tensor.dtype for tensor in tensors], constexprs)
    return _variants[key]


def private_launcher(
    compiled: Any, launch: Any, release: tuple[int, int], constants: tuple[Any, ...]
) -> Launcher | None:
    """Each release orders its arguments in its own way. The Nones are for hooks and for scratch memory."""
    if release not in _PRIVATE_LAUNCHERS:
        return None
    wrapper, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    if getattr(wrapper, "profile_scratch_size", 0) or getattr(wrapper, "gsan_enabled", False):
        return None  # a profiler or a sanitizer has instrumented the kernel
    settings: tuple[Any, ...]
    if release == (3, 1):
        settings = (function, metadata, None, None, None)
        return lambda place, arguments: launch(*place + settings + arguments)
    if release == (3, 6):
        settings = (function, False, wrapper.launch_pdl, None, None, metadata, None, None, None)
        return lambda place, arguments: launch(*place + settings + arguments + constants)
    types = (wrapper.arg_annotations, wrapper.kernel_signature)
    settings = (function, False, wrapper.launch_pdl, metadata, None, None, None, None, None, *types)
    return lambda place, arguments: launch(*place + settings + (arguments + constants,))


class Device:
    """One GPU, or the interpreter, as a place to compile for and to launch on."""

    def __init__(self, device: torch.device) -> None:
        gpu = gpu_info(device)
        assert isinstance(gpu, GpuInfo), gpu
        self.gpu, self.index = gpu, -1 if gpu.interpreted else device.index
        self.stream_of, index = _stream_getter(gpu), self.index
        is_alone = gpu.interpreted or torch.cuda.device_count() == 1
        self.is_current: Callable[[], bool] = (
            (lambda: True) if is_alone else lambda: torch.cuda.current_device() == index
        )

    def current(self) -> AbstractContextManager[object]:
        return nullcontext() if self.is_current() else torch.cuda.device(self.index)

    def load(self, kernels: Iterable[CompiledKernel]) -> None:
        """Compiles those that are not loaded yet, side by side where that is safe."""
        pending = [kernel for kernel in kernels if not kernel.is_loaded]
        if self.gpu.interpreted or not pending:
            return
        with self.current():
            # On Python 3.11.7, threads that parse at once can fail with "AST constructor recursion depth mismatch".
            if hasattr(triton, "AsyncCompileMode") and sys.version_info >= (3, 12, 3) and len(pending) > 1:
                # After a failure Triton leaves that mode on, in a context variable. So it gets a context to spoil.
                contextvars.copy_context().run(_compile_side_by_side, pending)
            for kernel in pending:
                kernel.load(self.gpu)

    def launch(
        self, kernel: CompiledKernel, grid: tuple[int, int, int], tensors: Sequence[Tensor], numbers: Sequence[float]
    ) -> None:
        """On this device's current stream, compiling first if need be."""
        if not kernel.is_loaded:
            self.load([kernel])
        with self.current():
            kernel.launch(grid, self.stream_of(self.index), tensors, numbers)

    def scratch(self, like: Tensor, floats: int, keep: bool = True) -> Tensor:
        """Uninitialised memory for one launch. A stream's launches run in order, so they can share a buffer.

        A captured launch may be replayed on any stream, so it takes its own from the graph's pool.
        """
        stream = self.stream_of(self.index)
        if not keep or floats > LARGEST_KEPT_SCRATCH or (stream and self._is_capturing()):
            return like.new_empty(floats, dtype=torch.float32)
        scratch = _kept_scratch.get((self.index, stream))
        if scratch is None or scratch.numel() < floats:
            scratch = _kept_scratch[self.index, stream] = like.new_empty(floats, dtype=torch.float32)
        return scratch

    def _is_capturing(self) -> bool:
        with self.current():
            return torch.cuda.is_current_stream_capturing()


device_for = functools.cache(Device)


def _compile_side_by_side(kernels: Sequence[CompiledKernel]) -> None:
    with ThreadPoolExecutor(len(kernels)) as pool, triton.AsyncCompileMode(pool):
        for kernel in kernels:
            kernel.compile()


def _stream_getter(gpu: GpuInfo) -> Callable[[int], int]:
    """A function from a device index to its current stream."""
    if gpu.interpreted:
        return lambda index: 0
    stream_of: Callable[[int], int] = triton.runtime.driver.active.get_current_stream
    if gpu.triton >= (3, 2):
        return stream_of

    def with_context(index: int) -> int:
        """An older launcher fails in a thread that has no CUDA context yet. Any call to the runtime binds one."""
        torch.cuda.is_current_stream_capturing()
        return stream_of(index)

    return with_context


def allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
    """Makes empty tensors on the current GPU as torch.compile's code does, in half the time of `new_empty`."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return functools.partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)  # type: ignore[attr-defined]
