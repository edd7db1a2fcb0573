"""The order in which a block's layers are quantized. Each stage sees the rounding errors of those before it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn

from .blocks import linear_layers, quantizable_layers
from .replay import Call
from .solver import hessian_bytes

Stage = dict[str, nn.Module]
_EXPERT_NUMBER = re.compile(r"(?<=\.)(expert_)?\d+(?=\.)")
_HESSIAN_BUDGET = 4 << 30  # bytes at a time. Hundreds of experts take several passes


def stages(block: nn.Module, call: Call, settings: Any) -> Iterator[Stage]:
    if listed := settings.modules_in_block_to_quantize:
        layers = linear_layers(block)
        found = [{name: layers[name] for name in names if name in layers} for names in listed]
    else:
        found = _in_order_of_use(block, call)
    if not settings.true_sequential:
        found = [{name: layer for stage in found for name, layer in stage.items()}]
    for stage in found:
        yield from _within_budget(stage)


def _in_order_of_use(block: nn.Module, call: Call) -> list[Stage]:
    """Layers that get the same input share a stage, and so does one projection of all the experts.

    A layer that is never called stays dense: its block reads the weight itself, or it does not serve text.
    """
    layers = quantizable_layers(block)
    roles = {layer: _EXPERT_NUMBER.sub("*", name) for name, layer in layers.items()}
    inputs: dict[str, Any] = {}
    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(lambda m, x: _keep_first(inputs, roles[m], x[0])))
        call.run(block)
    found: dict[int, Stage] = {id(x): {} for x in inputs.values()}
    for name, layer in layers.items():
        if roles[layer] in inputs:
            found[id(inputs[roles[layer]])][name] = layer
    return list(found.values())


def _keep_first(inputs: dict[str, Any], role: str, x: Any) -> None:
    inputs.setdefault(role, x)


def _within_budget(stage: Stage) -> Iterator[Stage]:
    part: Stage = {}
    needed = 0
    for name, layer in stage.items():
        if part and needed + hessian_bytes(layer) > _HESSIAN_BUDGET:
            yield part
            part, needed = {}, 0
        part[name] = layer
        needed += hessian_bytes(layer)
    if part:
        yield part
