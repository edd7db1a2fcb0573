"""Launches Hopper's kernel, whose copy engine finds x and the codes through *tensor maps*.

A map holds a matrix's address and shape, and the shape of the blocks to copy. Triton would encode the maps at every
launch, which takes longer than the launch. But addresses recur, so here the maps are kept.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .....device import GpuInfo, triton_release
from ....formats.tiling import GluonWords
from ....runtime.compiled import CompiledKernel, Grid, Launcher, bind_context, private_launcher
from .hopper_kernel import hopper_kernel
from .ring import X_LAYOUT

_MOST_MAPS = 2048  # of x, and of codes, for each compiled kernel. One takes about 600 bytes
_X, _CODES, _M, _N, _K = map(hopper_kernel.arg_names.index, ("x", "w0", "M", "N0", "K"))


class _Memory(NamedTuple):
    """All that Triton asks of the tensor behind a map. A real one would be kept alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def hopper_variant(
    words: GluonWords, dtypes: Sequence[torch.dtype], constexprs: dict[str, Any], subject: Any
) -> CompiledKernel:
    """It is called without the maps, as Ampere's kernel is."""
    fields = constexprs["META"].fields
    if fields["MOE"]:
        return CompiledKernel(hopper_kernel, dtypes, {"x_map": None, "code_map": None, **constexprs}, subject)
    return _MappedKernel(words, dtypes, {"code_map": None, **constexprs} if fields["TABLE"] else constexprs, subject)


class _MappedKernel(CompiledKernel):
    def __init__(
        self, words: GluonWords, dtypes: Sequence[torch.dtype], constexprs: dict[str, Any], subject: Any
    ) -> None:
        super().__init__(hopper_kernel, dtypes, constexprs, subject)
        self._words, self._fields, self._maps_codes = words, constexprs["META"].fields, "code_map" not in constexprs

    def _samples(self) -> list[Any]:
        maps = self._maps(0, 0, 128, 128, 128)
        return [*super()._samples()[: -len(maps)], *maps]

    def _launch_publicly(self, grid: Grid, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> None:
        arguments = (*map(Tensor.data_ptr, tensors), *numbers)
        bind_context()  # for encoding the maps
        maps = self._maps(*(arguments[index] for index in (_X, _CODES, _M, _N, _K)))
        super()._launch_publicly(grid, tensors, (*numbers, *maps))

    def _launcher(self, compiled: Any, gpu: GpuInfo) -> Launcher | None:
        without_encoding = inspect.getclosurevars(compiled.run.launch).nonlocals["launcher"]
        run = private_launcher(compiled, without_encoding, gpu.triton, self._constants())
        if run is None:
            return None
        x_map = _kept(self._x_blocks, compiled.metadata.tensordesc_meta[0])
        if not self._maps_codes:
            return lambda place, given: run(place, given + x_map(given[_X], given[_M], given[_K]))
        code_map = _kept(self._code_blocks, compiled.metadata.tensordesc_meta[1])
        return lambda place, given: run(
            place, given + x_map(given[_X], given[_M], given[_K]) + code_map(given[_CODES], given[_K], given[_N])
        )

    def _maps(self, x: int, codes: int, rows: int, n: int, k: int) -> list[Any]:
        return [self._x_blocks(x, rows, k), *([self._code_blocks(codes, k, n)] if self._maps_codes else [])]

    def _x_blocks(self, address: int, rows: int, k: int) -> Any:
        block = [self._fields["BLOCK_M"], self._fields["BLOCK_K"]]
        return TensorDescriptor(_Memory(address, self.dtypes[0]), [rows, k], [k, 1], block, X_LAYOUT.value)

    def _code_blocks(self, address: int, k: int, n: int) -> Any:
        fields, (height, width) = self._fields, self._words.shape(k, n)
        block = [fields["CODE_ROWS"], fields["CODE_COLUMNS"]]
        layout = gl.NVMMASharedLayout(fields["CODE_SWIZZLE"], fields["CODE_BITS"])
        return TensorDescriptor(_Memory(address, self._words.dtype), [height, width], [width, 1], block, layout)


def _kept(blocks: Callable[[int, int, int], Any], metadata: Any) -> Callable[[int, int, int], tuple[Any, ...]]:
    unused = [None] if (triton_release() or ()) >= (3, 8) else []

    @functools.lru_cache(_MOST_MAPS)
    def encoded(address: int, height: int, width: int) -> tuple[Any, ...]:
        bind_context()
        return tuple(make_tensordesc_arg(blocks(address, height, width), metadata, *unused))

    return encoded
