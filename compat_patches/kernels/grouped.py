"""Runs a block of gated experts in a fixed number of launches, with the routing left on the GPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cards import Card
from .launch import Program, current_test, load_all, scratch_for, stream_getter
from .layouts import ceil_div, readable
from .tiles import column_tiles, fused_tiles, scratch_floats
from .tiling import cheapest_tile, choose_splits
from .triton.grouped import combine_kernel, grouped_kernel, route_kernel, silu_kernel
from .variants import ROUTE_VARIANT, ROW_STRETCH, combine_variant, matmul_variant, row_variant
from .weight_table import Kind, WeightTable

# Unpacking this many weights takes about as long as one turn of the Python loop over the experts.
_WEIGHTS_PER_TURN = 64 << 20


class _Product(NamedTuple):
    program: Program
    grid: tuple[int, int, int]
    numbers: tuple[int, ...]
    scratch: int


class _Schedule(NamedTuple):
    rows: int  # of a block; 0 where each slot is a block of its own
    blocks: int
    inward: _Product
    outward: _Product
    scratch: int
    loop_is_faster: bool


class GroupedPlan:
    """Holds no tensors. `inward` is the gate and up projections, `outward` the down projection."""

    def __init__(self, inward: Kind, outward: Kind, dtype: torch.dtype, device: torch.device, card: Card) -> None:
        self._inward, self._outward, self._card = inward, outward, card
        self._index = -1 if card.interpreted else device.index
        self._is_current, self._stream_of = current_test(card, self._index), stream_getter(card)
        self._schedule_for = functools.lru_cache(maxsize=256)(self._choose_schedule)

        self._tiles = {
            kind: tuple(tile for tile in fused_tiles(kind.layout, kind.act_order, card) if not tile.gathers)
            for kind in (inward, outward)
        }
        self._products = {
            (kind, tile): Program(
                grouped_kernel,
                (dtype, dtype, torch.float32, torch.int64, torch.int32, *kind.types),
                matmul_variant(kind.layout, kind.act_order, tile, card, overlap=False),
            )
            for kind, tiles in self._tiles.items()
            for tile in tiles
        }
        self._route = Program(route_kernel, (torch.int64, torch.int32), ROUTE_VARIANT)
        self._silu = Program(silu_kernel, (dtype,), row_variant(inward.layout))
        self._combine = {
            shares: Program(combine_kernel, (dtype, dtype, torch.int64, shares), combine_variant(outward.layout))
            for shares in (dtype, torch.float32)
        }
        with torch.cuda.device(self._index):
            load_all([*self._products.values(), self._route, self._silu, *self._combine.values()], card)

    def loop_is_faster(self, tokens: int, top_k: int) -> bool:
        return self._schedule_for(tokens, top_k).loop_is_faster

    def run(
        self,
        inward: WeightTable,
        outward: WeightTable,
        act_fn: Callable[[Tensor], Tensor] | None,
        x: Tensor,
        chosen: Tensor,
        shares: Tensor,
    ) -> Tensor:
        """x is [tokens, hidden]; `chosen` and `shares` are [tokens, top_k]. An `act_fn` of None is SiLU."""
        index = self._index
        if not self._is_current():
            with torch.cuda.device(index):
                return self.run(inward, outward, act_fn, x, chosen, shares)
        (tokens, top_k), experts = chosen.shape, self._inward.experts
        slots, inner, width = tokens * top_k, self._inward.layout.out_features, self._outward.layout.out_features
        rows, blocks, first, second, floats, _ = self._schedule_for(tokens, top_k)
        x, chosen = readable(x), readable(chosen if chosen.dtype is torch.int64 else chosen.long())
        shares = readable(shares if shares.dtype in self._combine else shares.float())
        stream = self._stream_of(index)
        scratch = scratch_for(x, index, stream, floats, keep=True)

        routing = inward.views[0]  # any int32 will do where it is not read
        if rows:
            routing = routing.new_empty(slots + 3 * blocks)
            self._route.launch((experts, 1, 1), stream, (chosen, routing), (slots, experts, rows))
        gated = x.new_empty(2, slots, inner)
        first.program.launch(first.grid, stream, (x, gated, scratch, chosen, routing, *inward.views), first.numbers)
        if act_fn is None:
            self._silu.launch((slots, ceil_div(inner, ROW_STRETCH), 1), stream, (gated,), (slots, inner))
        else:
            gated = readable((act_fn(gated[0]) * gated[1]).to(x.dtype))
        results, out = x.new_empty(slots, width), x.new_empty(tokens, width)
        tensors = (gated, results, scratch, chosen, routing, *outward.views)
        second.program.launch(second.grid, stream, tensors, second.numbers)
        grid = (tokens, ceil_div(width, ROW_STRETCH), 1)
        self._combine[shares.dtype].launch(grid, stream, (results, out, chosen, shares), (top_k, experts, width))
        return out

    def _choose_schedule(self, tokens: int, top_k: int) -> _Schedule:
        slots, experts = tokens * top_k, self._inward.experts
        routed = tokens > 1 and 2 * slots > experts  # else too few slots share an expert to repay the sorting
        busy = math.ceil(1.3 * slots / experts) if routed else 1  # routing is uneven
        # Both products use the same blocks, so the kind with the narrower tiles chooses.
        rows = min(cheapest_tile(tiles, busy).rows for tiles in self._tiles.values())
        blocks = slots // rows + experts if routed else slots
        working = min(slots, max(experts, slots // rows)) if routed else slots

        def product(kind: Kind, sharing: int) -> _Product:
            layout, parts = kind.layout, kind.parts
            tile = next(tile for tile in self._tiles[kind] if tile.rows >= rows)
            columns = column_tiles(layout, tile)
            splits = choose_splits(layout, tile, working * parts * columns, min(busy, rows), self._card)
            grid = (blocks * parts, columns, splits)
            sizes = (layout.out_features, layout.in_features, layout.groups)
            numbers = (slots, experts, parts, sharing, int(routed), splits, int(kind.has_bias), *sizes)
            return _Product(self._products[kind, tile], grid, numbers, scratch_floats(tile, grid, parts * slots))

        # Each block unpacks its expert again. The loop unpacks it once, for about the price of three blocks.
        layout = self._inward.layout
        wasted = (ceil_div(busy, rows) - 3) * layout.in_features * layout.out_features if rows < 64 else 0
        products = product(self._inward, top_k), product(self._outward, 1)
        floats = max(product.scratch for product in products)
        return _Schedule(rows if routed else 0, blocks, *products, floats, wasted > _WEIGHTS_PER_TURN)


@functools.cache
def grouped_plan_for(*key: Any) -> GroupedPlan:
    """The GroupedPlan with these constructor arguments."""
    return GroupedPlan(*key)
