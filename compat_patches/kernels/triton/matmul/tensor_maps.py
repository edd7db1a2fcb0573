"""Launches Hopper's pipelined kernel, whose copy engine finds x and the codes through *tensor maps*.

A map holds a matrix's address and shape, and the shape of the blocks to copy. Triton would encode both maps at every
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
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...device import GpuInfo, triton_release
from ..runtime.compiled import CompiledKernel, Launcher, bind_context, private_launcher
from .jit.pipelined.hopper_kernel import hopper_kernel
from .jit.pipelined.ring import HALVES_LAYOUT, WORDS_LAYOUT, X_LAYOUT
from .tiles import Tiling

_MOST_MAPS = 2048  # of x, and of codes, for each compiled kernel. One takes about 600 bytes


class _Memory(NamedTuple):
    """All that Triton asks of the tensor behind a map. A real one would be kept alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class HopperKernel(CompiledKernel):
    """It is called without the maps, as ampere_kernel is."""

    def __init__(self, tiling: Tiling, pointer_types: Sequence[torch.dtype], constexprs: dict[str, Any]) -> None:
        super().__init__(hopper_kernel, pointer_types, constexprs)
        self._tiling = tiling

    def _samples(self) -> list[Any]:
        return [*super()._samples()[:-2], self._x_blocks(0, 128, 128), self._code_blocks(0, 128, 128)]

    def _launch_publicly(self, grid: tuple[int, int, int], tensors: Sequence[Tensor], numbers: Sequence[Any]) -> None:
        rows, _, n, k = numbers[:4]
        maps = self._x_blocks(tensors[0].data_ptr(), rows, k), self._code_blocks(tensors[3].data_ptr(), k, n)
        bind_context()
        super()._launch_publicly(grid, tensors, (*numbers, *maps))

    def _launcher(self, compiled: Any, gpu: GpuInfo) -> Launcher | None:
        without_encoding = inspect.getclosurevars(compiled.run.launch).nonlocals["launcher"]
        run = private_launcher(compiled, without_encoding, gpu.triton, self._constants())
        if run is None:
            return None
        x_map, code_map = map(_kept, (self._x_blocks, self._code_blocks), compiled.metadata.tensordesc_meta)

        def with_maps(place: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
            rows, _, n, k = arguments[8:12]
            run(place, arguments + x_map(arguments[0], rows, k) + code_map(arguments[3], k, n))

        return with_maps

    def _x_blocks(self, address: int, rows: int, k: int) -> Any:
        block = [self.constexprs["BLOCK_M"], self.constexprs["BLOCK_K"]]
        return TensorDescriptor(_Memory(address, self.dtypes[0]), [rows, k], [k, 1], block, X_LAYOUT.value)

    def _code_blocks(self, address: int, k: int, n: int) -> Any:
        dtype, shape = self._tiling.code_matrix(k, n)
        _, block = self._tiling.code_matrix(self.constexprs["BLOCK_K"], 128)
        layout = HALVES_LAYOUT if dtype is torch.int16 else WORDS_LAYOUT
        return TensorDescriptor(_Memory(address, dtype), shape, [shape[1], 1], block, layout.value)


def _kept(blocks: Callable[[int, int, int], Any], metadata: Any) -> Callable[[int, int, int], tuple[Any, ...]]:
    unused = [None] if (triton_release() or ()) >= (3, 8) else []

    @functools.lru_cache(_MOST_MAPS)
    def encoded(address: int, height: int, width: int) -> tuple[Any, ...]:
        bind_context()
        return tuple(make_tensordesc_arg(blocks(address, height, width), metadata, *unused))

    return encoded
