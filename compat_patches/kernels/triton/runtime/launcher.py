"""A GPU as a place to load kernels and to launch them. A kernel is loaded once it is built and has been found right."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor

from ....engine.messages import warn_once
from ....torch_internals import empty_on_current_gpu
from ...device import GpuInfo, gpu_info
from ...interface import Unavailable
from . import failures, self_check
from .compiled import CompiledKernel, Grid, bind_context
from .failures import Failure, Unchecked

LARGEST_KEPT_SCRATCH = 5 << 20  # floats: enough for every launch of a pipelined kernel on an H100

_kept_scratch: dict[tuple[int, int], Tensor] = {}


class Device:
    """One GPU, or the interpreter. Get it from `device_for`."""

    def __init__(self, device: torch.device) -> None:
        gpu = gpu_info(device)
        assert isinstance(gpu, GpuInfo), gpu
        self.device, self.gpu, self.index = device, gpu, -1 if gpu.interpreted else device.index
        self.stream_of, index = _stream_getter(gpu), self.index
        is_alone = gpu.interpreted or torch.cuda.device_count() == 1
        self.is_current: Callable[[], bool] = (
            (lambda: True) if is_alone else lambda: torch.cuda.current_device() == index
        )
        self._variants: dict[tuple[Any, ...], CompiledKernel] = {}
        self._has_built = False
        # Set by each product, for the short kernels after it. The preloaded loop gains from beginning while the last
        # product still runs. The others would spread unevenly over the GPU, and take up to a third longer.
        self.hands_over_early = 0

    def current(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.is_current() else torch.cuda.device(self.index)

    def shared(self, variant: CompiledKernel) -> CompiledKernel:
        """This device's one object for that variant, so that all its users share the loading and the verdict."""
        return self._variants.setdefault(variant.key, variant)

    def load(self, variants: Iterable[CompiledKernel]) -> None:
        """Raises `Unavailable` if one of them cannot be built, or disagrees with its reference."""
        self.try_load(variants := list(variants))
        for variant in variants:
            if variant.failure:
                raise Unavailable(str(variant.failure))
            if not variant.is_loaded:
                raise Unchecked(f"{variant.name} cannot be checked while a CUDA graph is being captured")

    def can_launch(self, variant: CompiledKernel) -> bool:
        if not variant.is_loaded:
            self.try_load([variant])
        return variant.is_loaded

    def try_load(self, variants: Iterable[CompiledKernel]) -> None:
        """Afterwards each `is_loaded`, or has a `failure`. Only during a capture may one be left with neither."""
        pending = [variant for variant in dict.fromkeys(variants) if not variant.is_loaded and not variant.failure]
        if not pending:
            return
        self.build(pending)
        faults = {each: self_check.known_fault(each, self.gpu) for each in pending if not each.failure}
        if unchecked := [variant for variant, fault in faults.items() if fault is None]:
            if self._is_capturing():
                warn_once(
                    "a CUDA graph was captured before its kernels had ever run here, so it holds slower code. "
                    "Call the model once before the capture."
                )
            else:
                faults.update(zip(unchecked, self.check(unchecked)))
        for variant, fault in faults.items():
            variant.is_loaded, variant.failure = fault == "", Failure(variant.name, fault, True) if fault else None
        if dropped := [variant.failure for variant in faults if variant.failure]:
            failures.record(self.device, dropped)

    def build(self, variants: Sequence[CompiledKernel]) -> None:
        """Compiles them, side by side where that is safe. One that fails gets a `failure`."""
        pending = [variant for variant in variants if not variant.is_built and not variant.failure]
        with self.current():
            # On Python 3.11.7, threads that parse at once can fail with "AST constructor recursion depth mismatch".
            is_safe = hasattr(triton, "AsyncCompileMode") and sys.version_info >= (3, 12, 3)
            if is_safe and len(pending) > 1 and not self.gpu.interpreted:
                # After a failure Triton leaves that mode on, in a context variable. So it gets a context to spoil.
                contextvars.copy_context().run(_compile_side_by_side, pending)
            for variant in pending:
                if variant.failure:
                    continue
                try:
                    variant.build(self.gpu)
                    self._has_built = True
                except Exception as error:
                    # If the very first one fails, the others would too, and take seconds each to do so.
                    failure = Failure(variant.name * self._has_built, failures.cause_unless_fatal(error))
                    for each in [variant] if self._has_built else pending:
                        each.failure = failure
                    failures.record(self.device, [failure])

    def check(self, variants: Sequence[CompiledKernel]) -> list[str]:
        """What is wrong with each of these built variants, if anything, whatever an earlier check has found."""
        return self_check.find_faults(variants, self.device, self.gpu, lambda: self.stream_of(self.index))

    def launch(self, kernel: CompiledKernel, grid: Grid, tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
        """On this device's current stream. It loads the kernel first if need be, which may raise `Unavailable`."""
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
            return not self.gpu.interpreted and torch.cuda.is_current_stream_capturing()


device_for = functools.cache(Device)


def kernel_variant(kernel: Any, tensors: Sequence[Tensor], constexprs: dict[str, Any]) -> CompiledKernel:
    """The variant for these tensors' device and dtypes. Looking it up is too slow for anything but a capture."""
    return device_for(tensors[0].device).shared(CompiledKernel(kernel, [each.dtype for each in tensors], constexprs))


def _compile_side_by_side(variants: Sequence[CompiledKernel]) -> None:
    # A failure shows again when that variant is built by itself.
    with contextlib.suppress(Exception), ThreadPoolExecutor(len(variants)) as pool, triton.AsyncCompileMode(pool):
        for variant in variants:
            variant.compile()


def _stream_getter(gpu: GpuInfo) -> Callable[[int], int]:
    """A function from a device index to its current stream."""
    if gpu.interpreted:
        return lambda index: 0
    stream_of: Callable[[int], int] = triton.runtime.driver.active.get_current_stream
    if gpu.triton >= (3, 2):
        return stream_of

    def with_context(index: int) -> int:
        bind_context()  # for the older launchers
        return stream_of(index)

    return with_context


def allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
    """Makes empty, contiguous tensors on the current GPU."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return empty_on_current_gpu(shape, strides, dtype)
