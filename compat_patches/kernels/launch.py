"""Compiles a kernel ahead of its first use and launches it with little host time.

Decoding is bound by the host, and `kernel[grid](...)` spends most of its time choosing among
compiled variants. Where a test covers Triton's private launcher, we call that with raw addresses.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor

from .cards import Card

# Release -> whether its launcher also takes the compile-time arguments.
_PRIVATE_LAUNCHERS = {(3, 1): False, (3, 6): True, (3, 7): True}
_LARGEST_KEPT_SCRATCH = 1 << 20  # floats; beyond this, the kernel takes far longer than an allocation

_kept_scratch: dict[tuple[int, int], Tensor] = {}


class Program:
    """One variant of a kernel on one device."""

    def __init__(self, kernel: Any, pointer_types: Sequence[torch.dtype], variant: dict[str, Any]) -> None:
        self._kernel, self._pointer_types, self._variant = kernel, pointer_types, variant
        self._run: Callable[..., None] | None = None

    def compile(self) -> Any:
        numbers = [name for name in self._kernel.arg_names[len(self._pointer_types) :] if name not in self._variant]
        return self._kernel.warmup(*self._pointer_types, *[0] * len(numbers), grid=(1,), **self._variant)

    def load(self, card: Card) -> None:
        compiled = self.compile()
        if card.triton in _PRIVATE_LAUNCHERS:
            self._run = compiled.run  # reading this loads the binary, which sets `function`
            self._handles = (compiled.function, compiled.packed_metadata, None, None, None)
            constants = [self._variant[name] for name in self._kernel.arg_names if name in self._variant]
            self._constants = constants if _PRIVATE_LAUNCHERS[card.triton] else []

    def launch(
        self, grid: tuple[int, int, int], stream: int, tensors: Sequence[Tensor], numbers: Sequence[int]
    ) -> None:
        """The device of the tensors must be current, and each must be aligned to 16 bytes."""
        if self._run is None:
            self._kernel[grid](*tensors, *numbers, **self._variant)
        else:
            self._run(*grid, stream, *self._handles, *map(Tensor.data_ptr, tensors), *numbers, *self._constants)

    def prepared(
        self, grid: tuple[int, int, int], stream: int, tensors: Sequence[Tensor], numbers: Sequence[int]
    ) -> Callable[[int, int], None] | None:
        """`launch` as a function of the first two addresses, with `tensors` as the rest, which it does not hold."""
        if self._run is None:
            return None
        run = functools.partial(self._run, *grid, stream, *self._handles)
        rest = (*map(Tensor.data_ptr, tensors), *numbers, *self._constants)
        return lambda first, second: run(first, second, *rest)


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
    return triton.runtime.driver.active.get_current_stream  # type: ignore[no-any-return]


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
