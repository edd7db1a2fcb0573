"""One variant of a kernel, compiled ahead of its first use and launched with little host time.

Decoding is bound by the host, and `kernel[grid](...)` spends most of its time choosing among
compiled variants. Where a test covers Triton's private C launcher, we call that with raw addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...device import GpuInfo
from .failures import Failure

_PRIVATE_LAUNCHERS = ((3, 1), (3, 6), (3, 7), (3, 8), (3, 9))

Grid = tuple[int, int, int]
Launcher = Callable[[tuple[int, ...], tuple[Any, ...]], None]  # of the grid and stream, and the kernel's arguments


class CompiledKernel:
    """`dtypes` are those of the kernel's tensors, which come first among its arguments. `constexprs` include options.

    `subject` is for the kernel's self-check, where those two do not say enough to make up inputs.
    """

    def __init__(
        self, kernel: Any, dtypes: Sequence[torch.dtype], constexprs: dict[str, Any], subject: Any = None
    ) -> None:
        self.kernel, self.dtypes, self.subject = kernel, tuple(dtypes), subject
        self.constexprs = {"enable_fp_fusion": True, **constexprs}  # Triton 3.9 warns that this default will change
        self.key = (kernel.fn, *dtypes, *constexprs.items())
        self.binary = b""
        self.is_built = False
        self.is_loaded = False  # built, and found right
        self.failure: Failure | None = None  # why it was dropped
        self._run: Launcher | None = None

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    def __str__(self) -> str:
        dtypes = " ".join(str(dtype).removeprefix("torch.") for dtype in self.dtypes)
        return f"{self.name}({dtypes}; {', '.join(f'{name}={value}' for name, value in self.constexprs.items())})"

    def compile(self) -> Any:
        return self.kernel.warmup(*self._samples(), grid=(1,), **self.constexprs)

    def build(self, gpu: GpuInfo) -> None:
        """For the current device. Whatever can fail in Triton does so here, and not in a launch."""
        if not gpu.interpreted:
            compiled = self.compile()
            self._run, self.binary = self._launcher(compiled, gpu), compiled.asm["cubin"]
        self.is_built = True

    def launch(self, grid: Grid, stream: int, tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
        """The device of the tensors must be current, and each must be aligned to 16 bytes."""
        if self._run is None:
            self._launch_publicly(grid, tensors, numbers)
        else:
            self._run((*grid, stream), (*map(Tensor.data_ptr, tensors), *numbers))

    def bound(
        self, grid: Grid, stream: int, tensors: Sequence[Tensor], numbers: Sequence[float]
    ) -> Callable[[int, int], None] | None:
        """A launch that takes only the addresses of the first two tensors. It keeps the addresses of the other ones."""
        run, place, rest = self._run, (*grid, stream), (*map(Tensor.data_ptr, tensors), *numbers)
        if run is None or not self.is_loaded:
            return None
        return lambda first, second: run(place, (first, second, *rest))

    def _samples(self) -> list[Any]:
        """Stand-ins for the run-time arguments."""
        numbers = [name for name in self.kernel.arg_names[len(self.dtypes) :] if name not in self.constexprs]
        return [*self.dtypes, *[0] * len(numbers)]

    def _constants(self) -> tuple[Any, ...]:
        return tuple(self.constexprs[name] for name in self.kernel.arg_names if name in self.constexprs)

    def _launcher(self, compiled: Any, gpu: GpuInfo) -> Launcher | None:
        # Reading `run` builds the launcher and loads the binary.
        return private_launcher(compiled, getattr(compiled.run, "launch", None), gpu.triton, self._constants())

    def _launch_publicly(self, grid: Grid, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> None:
        self.kernel[grid](*tensors, *numbers, **self.constexprs)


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


def bind_context() -> None:
    """Some of the driver's functions fail in a thread with no CUDA context yet. Any call to the runtime binds one."""
    torch.cuda.is_current_stream_capturing()
