"""Runs a block of gated experts in a fixed number of launches, with the routing left on the GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...interface import WeightSpec
from ..matmul.heuristics import ExpertBlocks, choose_expert_blocks
from ..matmul.plan import Launch, Plan, Weights, plan_for
from ..matmul.weight_table import WeightTable
from ..ops.activation import gated_activation
from ..runtime.compiled import CompiledKernel
from ..runtime.memory import readable
from ..runtime.options import ELEMENTWISE_BLOCK_N, for_elementwise
from .jit import combine_kernel, route_kernel

FOR_ROUTE = {"CHUNK": 1024, "num_warps": 4}

Kinds = tuple[tuple[WeightSpec, ...], ...]  # the `parts` of each of a product's tables


class MoeKernel:
    """Holds no tensors. Like `TritonKernel`, it compiles at once all that any number of tokens could need.

    Each of the two products takes one launch for each kind of weight among the experts, such as 4 and 8 bits.
    """

    def __init__(self, gate_up: Kinds, down: Kinds, experts: int, dtype: torch.dtype) -> None:
        self._gate_up, self._down = _plans(gate_up, dtype), _plans(down, dtype)
        self._gate, self._experts, self._device = gate_up[0][0].layout, experts, self._down[0].device
        self._launches_for = functools.lru_cache(maxsize=256)(self._choose_launches)

        self._route = CompiledKernel(route_kernel, (torch.int64, torch.int32), FOR_ROUTE)
        self._silu = gated_activation("silu", self._gate.out_features, dtype, down[0][0].device)
        constants = for_elementwise(self._down[0].width, self._device.gpu, RANKS=4)
        self._combine = {
            weights_type: CompiledKernel(combine_kernel, (dtype, dtype, torch.int64, weights_type), constants)
            for weights_type in (dtype, torch.float32)
        }
        products = [kernel for plan in (*self._gate_up, *self._down) for kernel in plan.kernels]
        self._device.load([*products, self._route, self._silu.kernel, *self._combine.values()])

    def loop_is_faster(self, tokens: int, top_k: int) -> bool:
        return self._launches_for(tokens, top_k)[0].loop_is_faster

    def run(
        self,
        gate_up: Sequence[WeightTable],
        down: Sequence[WeightTable],
        act_fn: Callable[[Tensor], Tensor] | None,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
    ) -> Tensor:
        """x is [tokens, hidden]; the ids and their weights are [tokens, top_k]. An `act_fn` of None is SiLU."""
        (tokens, top_k), experts, width = topk_ids.shape, self._experts, self._down[0].width
        slots, (blocks, first, second) = tokens * top_k, self._launches_for(tokens, top_k)
        x, topk_ids = readable(x), readable(topk_ids if topk_ids.dtype is torch.int64 else topk_ids.long())
        topk_weights = readable(topk_weights if topk_weights.dtype in self._combine else topk_weights.float())

        routing = gate_up[0].views[0]  # any int32 will do where it is not read
        if blocks.is_sorted:
            routing = routing.new_empty(slots + 3 * blocks.launched)
            self._device.launch(self._route, (experts, 1, 1), (topk_ids, routing), (slots, experts, blocks.block_m))
        both = x.new_empty(slots, self._gate_up[0].width)
        for plan, launch, table in zip(self._gate_up, first, gate_up):
            plan.run(launch, x, both, (*table.views, topk_ids, routing))
        if act_fn is None:
            gated = self._silu(both)
        else:
            gate, up = both.chunk(2, -1)
            gated = readable((act_fn(gate) * up).to(x.dtype))
        results, out = x.new_empty(slots, width), x.new_empty(tokens, width)
        for plan, launch, table in zip(self._down, second, down):
            plan.run(launch, gated, results, (*table.views, topk_ids, routing))
        combine, grid = self._combine[topk_weights.dtype], (tokens, ceil_div(width, ELEMENTWISE_BLOCK_N), 1)
        self._device.launch(combine, grid, (results, out, topk_ids, topk_weights), (top_k, experts, width))
        return out

    def _choose_launches(self, tokens: int, top_k: int) -> tuple[ExpertBlocks, list[Launch], list[Launch]]:
        experts, slots = self._experts, tokens * top_k
        tiles = [plan.tiles for plan in (*self._gate_up, *self._down)]
        blocks = choose_expert_blocks(self._gate, tiles, experts, tokens, top_k)
        first = [plan.for_experts(blocks, experts, slots, slots_per_row=top_k) for plan in self._gate_up]
        return blocks, first, [plan.for_experts(blocks, experts, slots, slots_per_row=1) for plan in self._down]


def _plans(kinds: Kinds, dtype: torch.dtype) -> list[Plan]:
    return [plan_for(parts, dtype, Weights.SOME_EXPERTS if len(kinds) > 1 else Weights.EXPERTS) for parts in kinds]
