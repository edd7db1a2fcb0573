"""The compiled kernels for one kind of layer on one device, and how to launch them for each input."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cards import Card
from .launch import Program, allocator, current_test, is_kept, load_all, scratch_for, stream_getter
from .layouts import Layout, ceil_div, readable
from .tiles import DEQUANTIZE_TILE, column_tiles, fused_tiles, hqq_period, scratch_floats
from .tiling import choose_tiling
from .triton.dequantize import dequantize_kernel
from .triton.gathering import gathering_kernel
from .triton.matmul import matmul_kernel
from .variants import dequantize_variant, gathering_variant, matmul_variant


class _Launch(NamedTuple):
    program: Program
    grid: tuple[int, int, int]
    numbers: tuple[int, ...]
    out_shape: tuple[int, ...]
    scratch: int


class Plan:
    """Holds no tensors. `weights` is (qweight, scales, zeros, g_idx, bias), with stand-ins for those absent.

    Every variant that some row count could need is compiled here, so that a new prompt length never
    stalls a running model and nothing is compiled during graph capture.
    """

    def __init__(
        self,
        layout: Layout,
        act_order: bool,
        has_bias: bool,
        dtype: torch.dtype,
        weight_types: tuple[torch.dtype, ...],
        device: torch.device,
        card: Card,
    ) -> None:
        self._layout, self._has_bias, self._dtype, self._card = layout, has_bias, dtype, card
        self._sizes = (layout.out_features, layout.in_features, layout.groups, hqq_period(layout))
        self._device, self._index = device, -1 if card.interpreted else device.index
        self._is_current, self._stream_of = current_test(card, self._index), stream_getter(card)
        self._launch_for = functools.lru_cache(maxsize=256)(self._choose_launch)

        self._tiles = fused_tiles(layout, act_order, card) if dtype != torch.float32 else ()
        pointer_types = (dtype, dtype, torch.float32, *weight_types)
        self._fused = {
            tile: Program(gathering_kernel, pointer_types, gathering_variant(layout, tile))
            if tile.gathers
            else Program(matmul_kernel, pointer_types, matmul_variant(layout, act_order, tile, card))
            for tile in self._tiles
        }
        variant = dequantize_variant(layout, act_order, card)
        self._dequantize = Program(dequantize_kernel, (dtype, *weight_types[:4]), variant)
        with torch.cuda.device(self._index):
            load_all([*self._fused.values(), self._dequantize], card)

    def matmul(self, x: Tensor, weights: tuple[Tensor, ...], keep_scratch: bool) -> Tensor | None:
        """x @ weight + bias by the fused kernel, or None if it does not suit this input."""
        launch = self._launch_for(x.shape)
        index = self._index
        if launch is None or x.device != self._device:
            return None
        if not self._is_current():
            with torch.cuda.device(index):
                return self.matmul(x, weights, keep_scratch)
        x = readable(x)
        program, grid, numbers, out_shape, floats = launch
        out, stream = x.new_empty(*out_shape), self._stream_of(index)
        program.launch(grid, stream, (x, out, scratch_for(x, index, stream, floats, keep_scratch), *weights), numbers)
        return out

    def prepared(self, like: Tensor, weights: tuple[Tensor, ...]) -> Callable[[Tensor], Tensor | None] | None:
        """`matmul` for such inputs, these very weights and the current stream, while no graph captures that."""
        launch, index, stream_of = self._launch_for(like.shape), self._index, self._stream_of
        stream, is_current, is_capturing = stream_of(index), self._is_current, torch.cuda.is_current_stream_capturing
        if launch is None or not is_current() or (stream and is_capturing()):
            return None
        program, grid, numbers, out_shape, floats = launch
        scratch = scratch_for(like, index, stream, floats, keep=True)
        run = program.prepared(grid, stream, (scratch, *weights), numbers) if is_kept(scratch) else None
        if run is None:
            return None
        new_output = allocator(out_shape, like.dtype)

        def matmul(x: Tensor, _alive: Tensor = scratch) -> Tensor | None:
            address = x.data_ptr()
            if address % 16 or not x.is_contiguous() or not is_current():
                return None
            if stream_of(index) != stream or (stream and is_capturing()):
                return None
            out = new_output()
            run(address, out.data_ptr())
            return out

        return matmul

    def dequantize(self, weights: tuple[Tensor, ...]) -> Tensor:
        """The dense [K, N] weight."""
        if not self._is_current():
            with torch.cuda.device(self._index):
                return self.dequantize(weights)
        n, k = self._sizes[:2]
        transposed = self._layout.format == "hqq"
        dense = weights[0].new_empty((n, k) if transposed else (k, n), dtype=self._dtype)
        grid = (column_tiles(self._layout, DEQUANTIZE_TILE), ceil_div(k, DEQUANTIZE_TILE.depth), 1)
        self._dequantize.launch(grid, self._stream_of(self._index), (dense, *weights[:4]), self._sizes)
        return dense.T if transposed else dense

    def _choose_launch(self, shape: torch.Size) -> _Launch | None:
        layout, rows = self._layout, math.prod(shape[:-1])
        if not self._tiles or not rows or shape[-1:] != (layout.in_features,):
            return None
        tiling = choose_tiling(layout, self._tiles, rows, self._card)
        if tiling is None:
            return None
        tile, splits = tiling
        grid = (ceil_div(rows, tile.rows), column_tiles(layout, tile), splits)
        numbers = (rows, splits, int(self._has_bias), *self._sizes)
        out_shape = (*shape[:-1], layout.out_features)
        return _Launch(self._fused[tile], grid, numbers, out_shape, scratch_floats(tile, grid, rows))


@functools.cache
def plan_for(*key: Any) -> Plan:
    """The Plan with these constructor arguments."""
    return Plan(*key)
