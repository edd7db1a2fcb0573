"""Chooses the values that each group of weights may be rounded to."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .recipe import Recipe

_OVERSHOOTS = tuple(0.4 * trial for trial in range(8))  # in steps: how far a group's extreme may lie beyond the grid
_SMALLEST_SCALE = 2.0**-24  # in float16
_WEIGHTS_AT_A_TIME = 1 << 21


class Grid(NamedTuple):
    """A weight becomes `level * scale`, for a whole level from `lowest` to `highest`. Each is [groups, N]."""

    scales: Tensor
    lowest: Tensor  # the zero point, negated
    highest: Tensor

    def of(self, group: int | Tensor) -> Grid:
        return Grid(self.scales[group], self.lowest[group], self.highest[group])

    def nearest_levels(self, weight: Tensor) -> Tensor:
        return (weight / self.scales).round_().clamp_(self.lowest, self.highest)


def fit_grid(weight: Tensor, costs: Tensor | None, recipe: Recipe) -> Grid:
    """For groups of neighbouring rows. `costs` [K] says what a squared error costs in each row.

    A grid that cuts off a group's extremes is finer for all the rest, so the cheapest of several is taken.
    Without `costs` nothing is cut off, since the largest weights may be those that matter most.
    """
    size = recipe.layout(*weight.shape).group_size
    rows = size * max(1, _WEIGHTS_AT_A_TIME // (size * weight.shape[1]))
    parts = []
    for start in range(0, len(weight), rows):
        groups = _grouped(weight[start : start + rows], size)
        grid = _covering(groups, recipe)
        if costs is not None:
            grid = _cheapest(grid, groups, _grouped(costs[start : start + rows, None], size).mT, recipe.bits)
        parts.append(grid)
    return Grid(*(torch.cat(field)[:, 0] for field in zip(*parts)))


def _grouped(rows: Tensor, size: int) -> Tensor:
    """[groups, size, N]. Zeros fill up the last group, and lie on every grid."""
    return torch.unflatten(pad(rows, (0, 0, 0, -len(rows) % size)), 0, (-1, size))


def _covering(groups: Tensor, recipe: Recipe) -> Grid:
    below, above = -groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    top = 2**recipe.bits - 1
    if recipe.sym:
        zeros = torch.full_like(below, 2 ** (recipe.bits - 1))
    else:  # one below `zero_offset` would be stored as a negative number, which the libraries do not all read alike
        zeros = (top * below / (below + above)).nan_to_num().round().clamp(recipe.zero_offset, top)
    scales = torch.maximum(below / zeros.clamp(min=0.5), above / (top - zeros).clamp(min=0.5))
    return Grid(_as_stored(scales), -zeros, top - zeros)


def _cheapest(covering: Grid, groups: Tensor, costs: Tensor, bits: int) -> Grid:
    def cost_of(scales: Tensor) -> Tensor:
        levels = covering._replace(scales=scales).nearest_levels(groups)
        return costs @ levels.mul_(scales).sub_(groups).square_()

    trials = torch.stack([_as_stored(covering.scales / (1 + steps / 2 ** (bits - 1))) for steps in _OVERSHOOTS])
    best = torch.stack([cost_of(scales) for scales in trials]).min(0, keepdim=True).indices
    return covering._replace(scales=trials.gather(0, best)[0])


def _as_stored(scales: Tensor) -> Tensor:
    """The solver can make up only for the errors that it sees, so it works with the scales that the file will hold."""
    return scales.clamp(min=_SMALLEST_SCALE).half().float()
