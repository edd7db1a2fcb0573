"""Runs a block of experts in a fixed number of launches, with the routing left on the GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...interface import Unavailable, WeightSpec
from ..matmul.heuristics import ExpertBlocks, choose_expert_blocks, choose_splits
from ..matmul.plan import Plan, plan_for
from ..matmul.product import Launch, Weights
from ..matmul.routing import busy_blocks_variant, route_variant
from ..matmul.schedules import Schedule, count_slots
from ..matmul.weight_table import WeightTable
from ..ops.activation import Activation, gated_activation
from ..ops.combine import combine_variant
from ..runtime.compiled import CompiledKernel
from ..runtime.fixed_weights import are_weights_fixed
from ..runtime.memory import readable
from ..runtime.options import ELEMENTWISE_BLOCK_N

Kinds = tuple[tuple[WeightSpec, ...], ...]  # the `parts` of each of a product's tables

_SILU = Activation("silu")


class _Launches(NamedTuple):
    blocks: ExpertBlocks
    gate_up: list[Launch]
    down: list[Launch]


class MoeKernel:
    """Holds no tensors. Like `TritonKernel`, it loads at once all that any number of tokens could need.

    The parts of the first product are the gate and the up projection, or one weight that holds both, or the up
    projection alone. Each of the two products takes one launch for each kind of weight among the experts, such as 4 and
    8 bits.
    """

    def __init__(self, gate_up: Kinds, down: Kinds, experts: int, dtype: torch.dtype) -> None:
        self._gate_up, self._down, self._experts = _plans(gate_up, dtype), _plans(down, dtype), experts
        self._plans, self._device = [*self._gate_up, *self._down], self._down[0].device
        self._inner, self._width = self._down[0].product.shape
        self._launches_for = functools.lru_cache(maxsize=256)(self._choose_launches)

        if not all(plan.tiles for plan in self._plans):
            raise Unavailable("without tensor cores, the grouped kernel takes no act-order and no small groups")
        device, shared = self._device, self._device.shared
        self._route, self._busy_blocks = shared(route_variant()), shared(busy_blocks_variant())
        self._combine = {
            weights_dtype: shared(combine_variant(self._width, dtype, weights_dtype, device.gpu))
            for weights_dtype in (dtype, torch.float32)
        }
        self._pipelined = [
            tile for tile in self._down[0].pipelined_tiles if all(tile in p.variants for p in self._plans)
        ]
        needed = [self._route, *self._combine.values()]
        silu = gated_activation(_SILU, self._inner, dtype, device.device).kernel
        device.try_load([*needed, silu, *self._products()])
        if self._pipelined and any(variant.failure for variant in self._products()):
            self._pipelined = []
            device.try_load(self._products())
        device.load([*needed, *(variant for variant in self._products() if not variant.failure)])
        self._tiles = [[tile for tile in plan.tiles if plan.variants[tile].is_loaded] for plan in self._plans]
        if not all(self._tiles):
            raise Unavailable("every tile of the grouped kernel was dropped")

    def loop_is_faster(self, tokens: int, top_k: int) -> bool:
        return self._launches_for(tokens, top_k).blocks.loop_is_faster

    def run(
        self,
        gate_up: Sequence[WeightTable],
        down: Sequence[WeightTable],
        act_fn: Activation | Callable[[Tensor], Tensor] | None,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
    ) -> Tensor:
        """x is [tokens, hidden]; the ids and their weights are [tokens, top_k].

        An `act_fn` of None is the gated SiLU. One that is no `Activation` is run by torch, on the same input.
        """
        (tokens, top_k), experts, width = topk_ids.shape, self._experts, self._width
        slots, (blocks, first, second) = tokens * top_k, self._launches_for(tokens, top_k)
        if not blocks.is_sorted and are_weights_fixed():
            first, second = self._preloading(self._gate_up, first, top_k), self._preloading(self._down, second, None)
        x, topk_ids = readable(x), readable(topk_ids if topk_ids.dtype is torch.int64 else topk_ids.long())
        topk_weights = readable(topk_weights if topk_weights.dtype in self._combine else topk_weights.float())

        routing = self._routing(blocks, topk_ids) if blocks.is_sorted else (topk_ids, gate_up[0].any_int32)
        both = x.new_empty(slots, self._gate_up[0].width)
        for plan, launch, table in zip(self._gate_up, first, gate_up):
            plan.run(launch, x, both, (*table.views, *routing))
        gated = self._activate(_SILU if act_fn is None else act_fn, both)
        results, out = x.new_empty(slots, width), x.new_empty(tokens, width)
        for plan, launch, table in zip(self._down, second, down):
            plan.run(launch, gated, results, (*table.views, *routing))
        combine, grid = self._combine[topk_weights.dtype], (tokens, ceil_div(width, ELEMENTWISE_BLOCK_N), 1)
        numbers = (top_k, experts, width, self._device.hands_over_early)
        self._device.launch(combine, grid, (results, out, topk_ids, topk_weights), numbers)
        return out

    def _preloading(self, plans: list[Plan], launches: list[Launch], top_k: int | None) -> list[Launch]:
        """In place of those for unsorted slots, where a plan has that loop. Only the first product takes `top_k`."""

        def instead(plan: Plan, launch: Launch) -> Launch:
            slots = launch.grid[0]
            if (chosen := plan.preloading(slots)) is None:
                return launch
            tile, splits = chosen
            return plan.product.routed_launch(tile, slots, slots, splits, self._experts, top_k or 1, False, bool(top_k))

        return list(map(instead, plans, launches))

    def _products(self) -> list[CompiledKernel]:
        """The variants that the two products need."""
        if not self._pipelined:
            return [plan.variants[tile] for plan in self._plans for tile in plan.tiles]
        narrowest = self._pipelined[0].block_m
        plain = [plan.variants[tile] for plan in self._plans for tile in plan.tiles if tile.block_m < narrowest]
        return [*plain, *(plan.variants[tile] for plan in self._plans for tile in self._pipelined), self._busy_blocks]

    def _routing(self, blocks: ExpertBlocks, topk_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The two tensors from which the products learn it."""
        slots, experts = topk_ids.numel(), self._experts
        routing = topk_ids.new_empty(slots + 3 * blocks.launched, dtype=torch.int32)
        self._device.launch(self._route, (experts, 1, 1), (topk_ids, routing), (slots, experts, blocks.block_m))
        if not blocks.is_pipelined:
            return topk_ids, routing
        busy = routing.new_empty(1 + 3 * blocks.launched)
        self._device.launch(self._busy_blocks, (1, 1, 1), (routing, busy), (slots, blocks.launched))
        return routing, busy

    def _activate(self, act_fn: Activation | Callable[[Tensor], Tensor], both: Tensor) -> Tensor:
        if not isinstance(act_fn, Activation):
            return readable(act_fn(both).to(both.dtype))
        if both.shape[-1] != self._inner * (1 + act_fn.is_gated):
            raise ValueError(f"{act_fn} cannot turn {both.shape[-1]} columns into {self._inner}")
        activation = gated_activation(act_fn, self._inner, both.dtype, both.device)
        if self._device.can_launch(activation.kernel):
            return activation(both)
        return readable(act_fn(both.float()).to(both.dtype))

    def _choose_launches(self, tokens: int, top_k: int) -> _Launches:
        products, slots = [plan.product for plan in self._plans], tokens * top_k
        blocks = choose_expert_blocks(products, self._tiles, self._pipelined, self._experts, tokens, top_k)
        first = [self._launch(plan, blocks, slots, slots_per_row=top_k) for plan in self._gate_up]
        return _Launches(blocks, first, [self._launch(plan, blocks, slots, slots_per_row=1) for plan in self._down])

    def _launch(self, plan: Plan, blocks: ExpertBlocks, slots: int, slots_per_row: int) -> Launch:
        product, gpu, experts = plan.product, self._device.gpu, self._experts
        if blocks.is_pipelined:
            pipelined = next(tile for tile in self._pipelined if tile.block_m == blocks.block_m)
            programs = min(count_slots(gpu), blocks.launched * product.count_tiles(pipelined, 1))
            return product.pipelined_launch(Schedule(pipelined, programs, 0), slots, experts, slots_per_row)
        tile = next(tile for tile in self._tiles[self._plans.index(plan)] if tile.block_m >= blocks.block_m)
        programs = blocks.busy * product.count_tiles(tile, 1)
        splits = choose_splits(product.shape[0], tile, programs, blocks.rows_each, gpu)
        return product.routed_launch(tile, blocks.launched, slots, splits, experts, slots_per_row, blocks.is_sorted)


def _plans(kinds: Kinds, dtype: torch.dtype) -> list[Plan]:
    return [plan_for(parts, dtype, Weights.SOME_EXPERTS if len(kinds) > 1 else Weights.EXPERTS) for parts in kinds]
