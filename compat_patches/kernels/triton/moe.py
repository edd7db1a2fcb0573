"""Runs a block of gated experts in a fixed number of launches, with the routing left on the GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ...formats.bit_fields import ceil_div
from ..interface import WeightSpec
from .activation import gated_activation
from .constexprs import ELEMENTWISE_BLOCK_N, FOR_ROUTE, for_elementwise
from .heuristics import ExpertBlocks, choose_expert_blocks
from .jit.moe import combine_kernel, route_kernel
from .launcher import CompiledKernel
from .memory import readable
from .plan import Launch, Weights, plan_for
from .weight_table import WeightTable


class MoeKernel:
    """Holds no tensors. Like `TritonKernel`, it compiles at once all that any number of tokens could need."""

    def __init__(
        self, gate_up: tuple[WeightSpec, ...], down: tuple[WeightSpec, ...], experts: int, dtype: torch.dtype
    ) -> None:
        self._gate_up, self._down = plan_for(gate_up, dtype, Weights.EXPERTS), plan_for(down, dtype, Weights.EXPERTS)
        self._gate, self._experts, self._device = gate_up[0].layout, experts, self._down.device
        self._launches_for = functools.lru_cache(maxsize=256)(self._choose_launches)

        self._route = CompiledKernel(route_kernel, (torch.int64, torch.int32), FOR_ROUTE)
        self._silu = gated_activation("silu", self._gate.out_features, dtype, down[0].device)
        constants = for_elementwise(self._down.width, self._device.gpu, RANKS=4)
        self._combine = {
            weights_type: CompiledKernel(combine_kernel, (dtype, dtype, torch.int64, weights_type), constants)
            for weights_type in (dtype, torch.float32)
        }
        products = (*self._gate_up.kernels.values(), *self._down.kernels.values())
        self._device.load([*products, self._route, self._silu.kernel, *self._combine.values()])

    def loop_is_faster(self, tokens: int, top_k: int) -> bool:
        return self._launches_for(tokens, top_k)[0].loop_is_faster

    def run(
        self,
        gate_up: WeightTable,
        down: WeightTable,
        act_fn: Callable[[Tensor], Tensor] | None,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
    ) -> Tensor:
        """x is [tokens, hidden]; the ids and their weights are [tokens, top_k]. An `act_fn` of None is SiLU."""
        (tokens, top_k), experts, width = topk_ids.shape, self._experts, self._down.width
        slots, (blocks, first, second) = tokens * top_k, self._launches_for(tokens, top_k)
        x, topk_ids = readable(x), readable(topk_ids if topk_ids.dtype is torch.int64 else topk_ids.long())
        topk_weights = readable(topk_weights if topk_weights.dtype in self._combine else topk_weights.float())

        routing = gate_up.views[0]  # any int32 will do where it is not read
        if blocks.is_sorted:
            routing = routing.new_empty(slots + 3 * blocks.launched)
            self._device.launch(self._route, (experts, 1, 1), (topk_ids, routing), (slots, experts, blocks.block_m))
        both = x.new_empty(slots, self._gate_up.width)
        self._gate_up.run(first, x, both, (*gate_up.views, topk_ids, routing))
        if act_fn is None:
            gated = self._silu(both)
        else:
            gate, up = both.chunk(2, -1)
            gated = readable((act_fn(gate) * up).to(x.dtype))
        results, out = x.new_empty(slots, width), x.new_empty(tokens, width)
        self._down.run(second, gated, results, (*down.views, topk_ids, routing))
        combine, grid = self._combine[topk_weights.dtype], (tokens, ceil_div(width, ELEMENTWISE_BLOCK_N), 1)
        self._device.launch(combine, grid, (results, out, topk_ids, topk_weights), (top_k, experts, width))
        return out

    def _choose_launches(self, tokens: int, top_k: int) -> tuple[ExpertBlocks, Launch, Launch]:
        experts, slots = self._experts, tokens * top_k
        blocks = choose_expert_blocks(self._gate, [self._gate_up.tiles, self._down.tiles], experts, tokens, top_k)
        first = self._gate_up.for_experts(blocks, experts, slots, slots_per_row=top_k)
        return blocks, first, self._down.for_experts(blocks, experts, slots, slots_per_row=1)
