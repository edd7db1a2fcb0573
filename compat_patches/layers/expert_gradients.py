"""A block of frozen packed experts as one node of autograd's graph, where a loop would add a dozen for each expert.

The grouped kernel runs the forward pass, and only its inputs are saved. The backward pass expands the weights, a batch
of experts at a time, and computes the inner activations again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.functional import vjp
from torch.nn.functional import linear

from ..formats import PackedWeight
from ..kernels import LinearKernel
from .gates import Gate

_WEIGHTS_PER_BATCH = 64 << 20  # of its gate and up projections, which are dense together

Projection = tuple[LinearKernel, PackedWeight]
Expert = Sequence[Projection]  # gate, up and down, or the last two


@dataclass
class FrozenExperts:
    """Made for one call. It keeps the packed tensors alive until the backward pass."""

    run: Callable[[Tensor, Tensor, Tensor], Tensor]  # the grouped kernel
    experts: Sequence[Expert]
    gate: Gate

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return _Block.apply(x, topk_ids, topk_weights, self)  # type: ignore[no-any-return,no-untyped-call]


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, block: FrozenExperts) -> Tensor:
        ctx.block = block
        ctx.save_for_backward(x, topk_ids, topk_weights)
        return block.run(x, topk_ids, topk_weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """A slot is one token's choice of one expert, and its share is the router's weight for it."""
        x, topk_ids, topk_weights = ctx.saved_tensors
        (tokens, top_k), shares = topk_ids.shape, topk_weights.flatten()
        grad_slots, grad_shares = x.new_zeros(tokens * top_k, x.shape[-1]), shares.new_zeros(len(shares))
        with torch.autocast(x.device.type, enabled=False):
            for experts, counts, slots in _batches(ctx.block.experts, topk_ids.flatten()):
                rows = slots // top_k
                by_row, by_share = _gradients(experts, counts, ctx.block.gate, x[rows], grad[rows], shares[slots])
                grad_slots[slots], grad_shares[slots] = by_row, by_share.to(shares.dtype)
            # Unlike adding each row to its token as it comes, this sums in a fixed order.
            return grad_slots.view(tokens, top_k, -1).sum(1), None, grad_shares.view(tokens, top_k), None


def _batches(experts: Sequence[Expert], choices: Tensor) -> list[tuple[list[Expert], list[int], Tensor]]:
    """Each has some of the experts that got tokens, the number of slots of each, and those slots in that order."""
    ids, order = choices.sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(len(experts) + 1, dtype=ids.dtype, device=ids.device)).tolist()
    busy = [number for number in range(len(experts)) if starts[number] < starts[number + 1]]
    inputs, outputs = experts[0][0][1].layout.shape
    size = max(1, _WEIGHTS_PER_BATCH // (2 * inputs * outputs))
    batches = [busy[first : first + size] for first in range(0, len(busy), size)]
    return [
        ([experts[n] for n in ns], [starts[n + 1] - starts[n] for n in ns], order[starts[ns[0]] : starts[ns[-1] + 1]])
        for ns in batches
    ]


def _gradients(
    experts: list[Expert], counts: list[int], gate: Gate, x: Tensor, grad: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    """Those of x and of the shares, for share * down(gate(inward(x))). Each tensor has a row for each slot."""
    *inward, downs = zip(*experts)
    dense = [[kernel.dequantize(weight) for kernel, weight in part] for part in inward]
    runs, grads = x.split(counts), grad.split(counts)
    both = torch.cat([_outputs(runs, matrices, part) for matrices, part in zip(dense, inward)], -1)
    grad_inner = torch.cat([linear(run, kernel.dequantize(weight)) for run, (kernel, weight) in zip(grads, downs)])

    weighted = (grad_inner * shares[:, None]).to(x.dtype)
    inner, grad_both = vjp(gate, both, weighted, create_graph=torch.is_grad_enabled())
    grad_x = torch.cat([_through(run, matrices) for run, *matrices in zip(grad_both.split(counts), *dense)])

    # grad · down(inner), without computing `down`.
    grad_shares = (grad_inner.float() * inner).sum(-1)
    if any(weight.bias is not None for _, weight in downs):
        biases = [x.new_zeros(x.shape[-1]) if weight.bias is None else weight.bias for _, weight in downs]
        grad_shares = grad_shares + torch.cat([run.float() @ bias.float() for run, bias in zip(grads, biases)])
    return grad_x, grad_shares


def _outputs(runs: Sequence[Tensor], dense: Sequence[Tensor], projections: Sequence[Projection]) -> Tensor:
    return torch.cat(
        [
            run.mm(matrix) if weight.bias is None else weight.bias.to(run.dtype).addmm(run, matrix)
            for run, matrix, (_, weight) in zip(runs, dense, projections)
        ]
    )


def _through(grad: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """The gradient of the input of these [K, N] matrices, whose outputs lie side by side."""
    (first, matrix), *others = zip(grad.chunk(len(matrices), -1), matrices)
    total = linear(first, matrix)
    for part, matrix in others:
        total.addmm_(part, matrix.T)
    return total
