"""The order in which a block's layers are quantized. Each stage sees the rounding errors of those before it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import nn

from .linears import Layers, linear_layers, matrix_of, quantizable_layers
from .recipe import Recipe

Run = Callable[[], Any]  # calls the block with one batch of calibration data
_EXPERT_NUMBER = re.compile(r"(?<=\.)(expert_)?\d+(?=\.)")
_HESSIAN_BUDGET = 4 << 30  # bytes at a time. Hundreds of experts take several passes


class Stage(NamedTuple):
    """The layers whose Hessians one pass over the data collects."""

    siblings: list[Layers]  # those of each entry get the same input, as q, k and v do, and so share a Hessian
    has_one_input: bool  # so the pass can end there


def stages(block: nn.Module, run: Run, recipe: Recipe) -> Iterator[Stage]:
    """Unless the recipe lists them, siblings make a stage, and so does one projection of all the experts.

    A layer that is never called stays dense: its block reads the weight itself, or it does not serve text.
    """
    layers = linear_layers(block)
    inputs = _inputs_by_role(layers, run)
    found: list[list[str]]
    if listed := recipe.modules_in_block_to_quantize:
        found = [[name for name in names if name in layers] for names in listed]
    else:
        wanted = quantizable_layers(block, recipe.width_multiple)
        in_order_of_use = (name for role in inputs for name in wanted if _role(name) == role)
        found = _gathered(in_order_of_use, lambda name: inputs[_role(name)])
    if not recipe.true_sequential:
        found = [[name for names in found for name in names]]
    for names in filter(None, found):
        siblings = _gathered(names, lambda name: (_expert(name), inputs.get(_role(name), name)))
        has_one_input = len(siblings) == 1 and len(inputs.get(_role(names[0]), ())) == 1
        for part in _within_budget([{name: layers[name] for name in each} for each in siblings]):
            yield Stage(part, has_one_input)


def _role(name: str) -> str:
    """One batch leaves some experts idle, so each is taken to be wired like the others."""
    return _EXPERT_NUMBER.sub("*", name)


def _expert(name: str) -> tuple[str, ...]:
    return tuple(number[0] for number in _EXPERT_NUMBER.finditer(name))


def _inputs_by_role(layers: Layers, run: Run) -> dict[str, tuple[int, ...]]:
    """The identities of the tensors that each role is called with, in the order in which the roles are first used."""
    roles, seen = {layer: _role(name) for name, layer in layers.items()}, defaultdict(list)
    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, x: seen[roles[layer]].append(x[0])))
        run()
    return {role: tuple(map(id, tensors)) for role, tensors in seen.items()}


def _gathered(names: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    found = defaultdict(list)
    for name in names:
        found[key(name)].append(name)
    return list(found.values())


def _within_budget(siblings: list[Layers]) -> Iterator[list[Layers]]:
    part: list[Layers] = []
    needed = 0
    for layers in siblings:
        size = 4 * len(matrix_of(next(iter(layers.values())))) ** 2
        if part and needed + size > _HESSIAN_BUDGET:
            yield part
            part, needed = [], 0
        part.append(layers)
        needed += size
    yield part
