"""Launches one kind of weight on one GPU, with the best of the variants that have not been dropped."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor

from ...interface import Unavailable, WeightSpec
from ..formats.tiles import Tile
from ..runtime import failures
from ..runtime.compiled import CompiledKernel
from ..runtime.fixed_weights import are_weights_fixed
from ..runtime.launcher import device_for
from ..runtime.postponed import is_postponed
from . import checks  # noqa: F401  (it registers the kernels)
from .heuristics import choose_launch, choose_preloading, choose_schedule
from .product import AnyTile, Launch, Product, Weights
from .schedules import PipelinedTile

_Tile = TypeVar("_Tile", Tile, PipelinedTile)


class Plan:
    """Holds no tensors. Dense layers, merged layers and experts all use this."""

    def __init__(self, parts: tuple[WeightSpec, ...], dtype: torch.dtype, weights: Weights) -> None:
        self.device = device_for(parts[0].device)
        self.product = product = Product(parts, dtype, weights, self.device.gpu)
        self.width, self.tiles, self.pipelined_tiles = product.shape[1], product.tiles(), product.pipelined_tiles()
        self.variants = self._variants(self.tiles)
        try:
            with failures.building(parts[0].device, "the pipelined kernels"):
                self.variants |= self._variants(self.pipelined_tiles)
        except Unavailable:
            self.pipelined_tiles = ()
        self._loaded_launch = functools.lru_cache(maxsize=256)(self._load_best)

    def usual_variants(self) -> list[CompiledKernel]:
        """All that any number of rows needs, unless one of them is dropped."""
        narrowest = self.pipelined_tiles[0].block_m if self.pipelined_tiles else math.inf
        return [
            variant
            for tile, variant in self.variants.items()
            if isinstance(tile, PipelinedTile) or tile.block_m < narrowest
        ]

    def remaining(self, tiles: Iterable[_Tile]) -> list[_Tile]:
        return [tile for tile in tiles if not self.variants[tile].failure]

    def preloading(self, blocks: int) -> tuple[Tile, int] | None:
        """The tile and the splits of the preloaded loop for so many single rows, if it may run at present."""
        chosen = self._preloading_choice(blocks)
        if chosen is None or is_postponed(self.device, variant := self.variants[chosen[0]]):
            return None
        return chosen if self.device.can_launch(variant) else None

    def postpones(self, rows: int) -> bool:
        """Whether the best variant for so many rows is yet to be compiled, and the caller should do without it."""
        chosen = self._preloading_choice(1) if rows == 1 else None
        return chosen is not None and is_postponed(self.device, self.variants[chosen[0]])

    def for_rows(self, rows: int) -> Launch | None:
        """None where dequantizing the weight and calling cuBLAS is faster, or no variant is left for so many rows."""
        if rows == 1 and (chosen := self.preloading(1)):
            return self.product.tiled_launch(chosen[0], 1, chosen[1])
        try:
            return self._loaded_launch(rows)
        except failures.Unchecked:
            return None

    def run(
        self, launch: Launch, x: Tensor, out: Tensor, weights: tuple[Tensor, ...], keep_scratch: bool = True
    ) -> None:
        """`weights` are the kernel's tensors after the scratch memory. All must be readable in place."""
        scratch = self.device.scratch(x, launch.scratch_floats, keep_scratch)
        self.device.launch(self.variants[launch.tile], launch.grid, (x, out, scratch, *weights), launch.numbers)
        self.device.hands_over_early = int(isinstance(launch.tile, Tile) and launch.tile.loop == "preloaded")

    def _preloading_choice(self, blocks: int) -> tuple[Tile, int] | None:
        tiles = self.product.preloaded_tiles() if are_weights_fixed() else ()
        if not tiles:
            return None
        tile, splits = choose_preloading(self.product, tiles, blocks)
        if tile not in self.variants:
            self.variants = self.variants | self._variants([tile])  # another thread may be going through the old ones
        return tile, splits

    def _variants(self, tiles: Iterable[AnyTile]) -> dict[AnyTile, CompiledKernel]:
        return {tile: self.device.shared(self.product.variant(tile)) for tile in tiles}

    def _load_best(self, rows: int) -> Launch | None:
        while (launch := self._best(rows)) and not self.device.can_launch(variant := self.variants[launch.tile]):
            if not variant.failure:
                raise failures.Unchecked  # and so is not remembered
        return launch

    def _best(self, rows: int) -> Launch | None:
        product, tiles, pipelined = self.product, self.remaining(self.tiles), self.remaining(self.pipelined_tiles)
        if pipelined and rows > product.most_plain_rows:
            schedule = choose_schedule(product, pipelined, rows)
            return schedule and product.pipelined_launch(schedule, rows)
        chosen = choose_launch(product, tiles, rows) if tiles and rows else None
        return chosen and product.tiled_launch(chosen[0], rows, chosen[1])


plan_for = functools.cache(Plan)
