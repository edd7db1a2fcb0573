"""GPTQ (Frantar et al., 2022): rounds a matrix row by row, and lets later rows make up for the errors of earlier ones.

With the error E = W - Q and the factor H = Lᵀ diag(costs) L, the layer's output is off by

    tr(Eᵀ H E) = Σ_k costs[k] * |E[k] + Σ_{j<k} L[k, j] E[j]|²

Term k holds no later row, so the best row k, given those before it, is

    Q[k] = round(W[k] + Σ_{j<k} L[k, j] E[j])

This gives the codes of the paper's algorithm, which factorizes the inverse of H instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import PackedWeight
from .grid import Grid, fit_grid
from .hessian import Factor
from .recipe import Recipe
from .stochastic import goes_up

_BLOCK_K = 128  # rows that get the errors of all earlier blocks in one matrix product
_MOST_GAIN = 256.0
_BISECTIONS = 8
_SAMPLE_ROWS = 256
_CAST_ERROR = 0.4  # in epsilons. A cast to 16 bits alone takes weights 0.3 from their grid, and that is no adapter
_CROWDED = 0.15  # the mean cosine of the phase, where rounding to nearest loses a third of an update


class Solution(NamedTuple):
    codes: Tensor  # [K, N]
    scales: Tensor  # [groups, N]
    zeros: Tensor
    g_idx: Tensor  # [K]

    def pack(self, outputs: slice, recipe: Recipe) -> PackedWeight:
        codes, scales, zeros = (tensor[:, outputs] for tensor in self[:3])
        if not scales.isfinite().all():
            raise ValueError("its weights are too large for scales in float16")
        return recipe.layout(*codes.shape).pack(codes, scales.half(), zeros, self.g_idx.clone())


def solve(weight: Tensor, factor: Factor | None, recipe: Recipe, update: Tensor | None = None) -> Solution:
    """Without a factor, it rounds to nearest. `update` is the part of `weight` that was added to rounded values.

    The grids are fitted first. The rows can then be solved in the best order, whichever group each belongs to.
    """
    places, group_size = torch.arange(len(weight), device=weight.device), recipe.layout(*weight.shape).group_size
    order = places if factor is None else factor.order
    by_group = order if recipe.desc_act else places
    g_idx = by_group.argsort() // group_size
    back = order.argsort()
    grid = fit_grid(weight[by_group], None if factor is None else factor.costs[back][by_group], recipe)

    if update is None:
        update = _left_by_a_merge(weight, grid, g_idx)

    def with_feedback(target: Tensor, lower: Tensor) -> Tensor:
        return _with_feedback(target[order], lower, grid, g_idx[order].tolist())[back]

    if factor is not None:
        if update is not None:
            weight = _amplified(weight, update, factor, lambda w: with_feedback(w, factor.lower) * grid.scales[g_idx])
        levels = with_feedback(weight, factor.lower)
    elif update is not None:
        levels = _stochastic_levels(weight, update, grid.of(g_idx))
    else:
        groups = weight.split(group_size)
        levels = torch.cat([grid.of(group).nearest_levels(rows) for group, rows in enumerate(groups)])
    codes = levels.sub_(grid.lowest[g_idx])
    return Solution(codes.int(), grid.scales, -grid.lowest.int(), g_idx.int())


def _with_feedback(weight: Tensor, lower: Tensor, grid: Grid, groups: list[int]) -> Tensor:
    grids = [grid.of(group) for group in range(len(grid.scales))]
    errors, levels = torch.empty_like(weight), torch.empty_like(weight)
    for start in range(0, len(weight), _BLOCK_K):
        block = slice(start, start + _BLOCK_K)
        targets = torch.addmm(weight[block], lower[block, :start], errors[:start])
        for k, target in enumerate(targets, start):
            own = grids[groups[k]]
            levels[k] = level = own.nearest_levels(target.addmv_(errors[start:k].T, lower[k, start:k]))
            torch.addcmul(weight[k], level, own.scales, value=-1, out=errors[k])
    return levels


def _left_by_a_merge(weight: Tensor, grid: Grid, g_idx: Tensor) -> Tensor | None:
    """The weight's distance from the grid, if it lies as near as only one does that was rounded to it before.

    Other weights have no phase between two levels. But they crowd about zero, and the extremes define the grid.
    """
    sample = grid.of(g_idx[:_SAMPLE_ROWS])
    levels = weight[:_SAMPLE_ROWS] / sample.scales
    inner = levels[(levels.abs() > 0.5) & (levels > sample.lowest + 0.5) & (levels < sample.highest - 0.5)]
    if (2 * math.pi * inner).cos().sum() <= _CROWDED * len(inner) + 4 * math.sqrt(len(inner)):
        return None
    whole = grid.of(g_idx)
    distance = weight - whole.nearest_levels(weight) * whole.scales
    stored_as = torch.bfloat16 if torch.equal(weight.bfloat16().float(), weight) else torch.float16
    return distance if distance.norm() > _CAST_ERROR * torch.finfo(stored_as).eps * weight.norm() else None


def _stochastic_levels(weight: Tensor, update: Tensor, grid: Grid) -> Tensor:
    """`grid` has a row for each of the weight's. The draws differ from layer to layer, and not from run to run."""
    below = (weight / grid.scales).floor_().clamp_(grid.lowest, grid.highest - 1)
    generator = torch.Generator(weight.device).manual_seed(int(below.abs().sum()))
    return below + goes_up(weight, update, below * grid.scales, grid.scales, generator)


def _amplified(weight: Tensor, update: Tensor, factor: Factor, rounded: Callable[[Tensor], Tensor]) -> Tensor:
    """A weight whose rounding keeps the whole of `update`.

    An adapter moves a weight by a fraction of a step. If that weight lay on the grid, rounding puts it back there,
    and the adapter is gone. So we ask that each output's error be orthogonal to its update. By Lagrange, that means
    rounding the weight with a multiple of the update added, and bisection finds the multiple. It needs the feedback:
    without that, the same few inputs would err in every output, and ruin the model.
    """
    in_order = factor.lower.T @ (factor.costs[:, None] * (factor.lower @ update[factor.order]))
    direction = in_order[factor.order.argsort()]  # H @ update: orthogonal in the outputs, and not in the weights
    low, high = torch.ones_like(weight[0]), torch.full_like(weight[0], _MOST_GAIN)
    for _ in range(_BISECTIONS):
        gain = (low * high).sqrt()
        falls_short = ((weight - rounded(weight + (gain - 1) * update)) * direction).sum(0) > 0
        low, high = gain.where(falls_short, low), high.where(falls_short, gain)
    return weight + ((low * high).sqrt() - 1) * update
