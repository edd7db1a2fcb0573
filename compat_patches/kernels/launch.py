"""Compiles a kernel ahead of its first use and launches it with little host time.

Decoding is bound by the host, and `kernel[grid](...)` spends most of its time choosing among
compiled variants. Where a test covers Triton's private C launcher, we call that with raw addresses.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor

from .cards import Card

_PRIVATE_LAUNCHERS = ((3, 1), (3, 6), (3, 7))
_LARGEST_KEPT_SCRATCH = 1 << 20  # floats; beyond this, the kernel takes far longer than an allocation

_Launcher = Callable[[tuple[int, ...], tuple[int, ...]], None]  # of the grid and stream, and the kernel's arguments

_kept_scratch: dict[tuple[int, int], Tensor] = {}


class Program:
    """One variant of a kernel on one device."""

    def __init__(self, kernel: Any, pointer_types: Sequence[torch.dtype], variant: dict[str, Any]) -> None:
        self._kernel, self._pointer_types, self._variant = kernel, pointer_types, variant
        self._run: _Launcher | None = None

    def compile(self) -> Any:
        numbers = [name for name in self._kernel.arg_names[len(self._pointer_types) :] if name not in self._variant]
        return self._kernel.warmup(*self._pointer_types, *[0] * len(numbers), grid=(1,), **self._variant)

    def load(self, card: Card) -> None:
        constants = tuple(self._variant[name] for name in self._kernel.arg_names if name in self._variant)
        self._run = _private_launcher(self.compile(), card.triton, constants)

    def launch(
        self, grid: tuple[int, int, int], stream: int, tensors: Sequence[Tensor], numbers: Sequence[int]
    ) -> None:
        """The device of the tensors must be current, and each must be aligned to 16 bytes."""
        if self._run is None:
            self._kernel[grid](*tensors, *numbers, **self._variant)
        else:
            self._run((*grid, stream), (*map(Tensor.data_ptr, tensors), *numbers))

    def prepared(
        self, grid: tuple[int, int, int], stream: int, tensors: Sequence[Tensor], numbers: Sequence[int]
    ) -> Callable[[int, int], None] | None:
        """`launch` as a function of the first two addresses, with `tensors` as the rest, which it does not hold."""
        run, place, rest = self._run, (*grid, stream), (*map(Tensor.data_ptr, tensors), *numbers)
        return None if run is None else lambda first, second: run(place, (first, second, *rest))


def _private_launcher(compiled: Any, release: tuple[int, int], constants: tuple[Any, ...]) -> _Launcher | None:
    """Each release orders its arguments in its own way. The Nones are for hooks and for scratch memory."""
    if release not in _PRIVATE_LAUNCHERS:
        return None
    wrapper = compiled.run  # reading this loads the binary, which sets `function`
    if getattr(wrapper, "profile_scratch_size", 0):  # a profiler has instrumented the kernel
        return None
    launch, function, metadata = wrapper.launch, compiled.function, compiled.packed_metadata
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


def load_all(programs: Sequence[Program], card: Card) -> None:
    if card.interpreted:
        return
    # On Python 3.11.7, threads that parse at once can fail with "AST constructor recursion depth mismatch".
    if hasattr(triton, "AsyncCompileMode") and sys.version_info >= (3, 12, 3):
        with ThreadPoolExecutor(len(programs)) as pool, triton.AsyncCompileMode(pool):
            for program in programs:
                program.compile()
    for program in programs:
        program.load(card)


@functools.cache
def stream_getter(card: Card) -> Callable[[int], int]:
    """A function from a device index to its current stream."""
    if card.interpreted:
        return lambda index: 0
    stream_of: Callable[[int], int] = triton.runtime.driver.active.get_current_stream
    if card.triton >= (3, 2):
        return stream_of

    def with_context(index: int) -> int:
        """An older launcher fails in a thread that has no CUDA context yet. Any call to the runtime binds one."""
        torch.cuda.is_current_stream_capturing()
        return stream_of(index)

    return with_context


def current_test(card: Card, index: int) -> Callable[[], bool]:
    """A function that tells whether this device is the current one."""
    if card.interpreted or torch.cuda.device_count() == 1:
        return lambda: True
    return lambda: torch.cuda.current_device() == index


def allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
    """Makes empty tensors on the current GPU as torch.compile's code does, in half the time of `new_empty`."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return functools.partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)  # type: ignore[attr-defined]


def scratch_for(like: Tensor, index: int, stream: int, floats: int, keep: bool) -> Tensor:
    """Uninitialised memory for one launch. A stream's launches run in order, so they can share a buffer.

    A captured launch may be replayed on any stream, so it takes its own from the graph's pool.
    """
    if not keep or floats > _LARGEST_KEPT_SCRATCH or (stream and torch.cuda.is_current_stream_capturing()):
        return like.new_empty(floats, dtype=torch.float32)
    scratch = _kept_scratch.get((index, stream))
    if scratch is None or scratch.numel() < floats:
        scratch = _kept_scratch[index, stream] = like.new_empty(floats, dtype=torch.float32)
    return scratch


def is_kept(scratch: Tensor) -> bool:
    return scratch.numel() <= _LARGEST_KEPT_SCRATCH
