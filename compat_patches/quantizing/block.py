"""Quantizes one decoder block, stage by stage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from ..formats import PackedWeight
from ..layers.linear import QuantizedLinear
from .hessian import Hessian
from .linears import Layers, matrix_of
from .recipe import Recipe
from .solver import solve
from .stages import Run, Stage, stages


class _Seen(Exception):
    """Ends a pass through the block once it has shown all that the stage needs."""


def round_block(
    block: nn.Module, path: str, recipe: Recipe, probe: Run, runs: Sequence[Run], updates: Mapping[str, Tensor]
) -> dict[str, PackedWeight]:
    """The layers stay dense for now, with the values of their packed weights.

    `probe` shows how the block is wired, and `runs` calibrate. With none, the weights are rounded to nearest.
    `updates` has, by layer, the [K, N] matrices that were added to weights which had been rounded before.
    """
    packed: dict[str, PackedWeight] = {}
    for stage in stages(block, probe, recipe):
        hessians = _hessians(stage, runs) if runs else {}
        for number, siblings in enumerate(stage.siblings):
            packed.update(_round_siblings(siblings, path, hessians.pop(number, None), recipe, updates))
    return packed


def replace_layers(block: nn.Module, packed: Mapping[str, PackedWeight]) -> None:
    for path, weight in packed.items():
        dense = block.get_submodule(path)
        layer = QuantizedLinear(weight._replace(bias=getattr(dense.bias, "data", None))).eval()
        layer.dense_dtype = matrix_of(dense).dtype
        parent, _, name = path.rpartition(".")
        setattr(block.get_submodule(parent), name, layer)


def _hessians(stage: Stage, runs: Sequence[Run]) -> dict[int, Hessian]:
    def observe(hessian: Hessian, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        hessian.add(args[0])
        if stage.has_one_input:
            raise _Seen

    hessians = {}
    with ExitStack() as hooks:
        for number, siblings in enumerate(stage.siblings):
            first = next(iter(siblings.values()))
            hessians[number] = Hessian(len(matrix_of(first)), matrix_of(first).device)
            hooks.enter_context(first.register_forward_pre_hook(partial(observe, hessians[number])))
        for run in runs:
            with suppress(_Seen):
                run()
    return hessians


def _round_siblings(
    siblings: Layers, path: str, hessian: Hessian | None, recipe: Recipe, updates: Mapping[str, Tensor]
) -> Iterator[tuple[str, PackedWeight]]:
    """Outputs do not affect each other, so layers with one input are solved as one matrix."""
    matrices = {name: matrix_of(layer) for name, layer in siblings.items()}
    weight, update = torch.cat(list(matrices.values()), 1).float(), None
    if updates.keys() & matrices.keys():
        parts = [updates.get(name, torch.zeros_like(matrix)).to(weight) for name, matrix in matrices.items()]
        update = torch.cat(parts, 1)
    with _naming(f"{path}.{next(iter(siblings))}"):
        solution = solve(weight, hessian.factor(recipe.damp_percent) if hessian else None, recipe, update)
    ends = accumulate(matrix.shape[1] for matrix in matrices.values())
    for (name, matrix), end in zip(matrices.items(), ends):
        with _naming(f"{path}.{name}"):
            packed = solution.pack(slice(end - matrix.shape[1], end), recipe)
        matrix.copy_(packed.dequantize(torch.float32))
        yield name, packed


@contextmanager
def _naming(layer: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot quantize {layer}: {error}.") from None
