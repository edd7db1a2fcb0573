"""GPTQ over a whole model: block by block, and within a block stage by stage."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers.utils.logging import tqdm

from compat_patches.engine.messages import warn_once
from compat_patches.formats import PackedWeight
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.passes.prepare import prepare

from ..._shared.quantizing.refusals import require_finite
from ..moe.unfuse import unfuse_experts
from .blocks import Blocks, find_blocks, linear_layers, stacked_weights
from .calibration_data import Batch
from .placement import on_best_device, undispatched
from .replay import Call, Replay
from .settings import ZERO_OFFSETS, packing_of
from .solver import LayerSolver, matrix_of
from .stages import stages


def quantize_model(model: Any, batches: list[Batch], settings: Any) -> Blocks:
    blocks = find_blocks(model, settings.block_name_to_quantize)
    require_finite(model, "quantize")
    _require_own_weights(blocks)
    if any(map(stacked_weights, blocks.modules)):
        _separate_experts(model, blocks)
    _require_listed_layers(blocks, settings.modules_in_block_to_quantize)
    replays = [Replay(model.eval(), blocks.modules, batch) for batch in batches]
    with torch.no_grad():
        for number, block in enumerate(tqdm(blocks.modules, desc=f"Quantizing {blocks.path}", unit="block")):
            with on_best_device(block) as device:
                calls = [replay.arguments(device) for replay in replays]
                packed = _round_block(block, f"{blocks.path}.{number}", calls, settings)
                for replay, call in zip(replays, calls):
                    replay.advance(call)
                _replace_layers(block, packed)
    with undispatched(model, blocks):
        prepare(model)
    return blocks


def _separate_experts(model: Any, blocks: Blocks) -> None:
    with undispatched(model, blocks):
        unfuse_experts(model, lambda path: path.startswith(f"{blocks.path}."))
    for name in sorted({name for block in blocks.modules for name in stacked_weights(block)}):
        warn_once(f"{name} stays unquantized in each block, because it is a stack of matrices that we cannot separate.")


def _require_own_weights(blocks: Blocks) -> None:
    owners: dict[int, str] = {}
    for number, block in enumerate(blocks.modules):
        for name, layer in linear_layers(block).items():
            path = f"{blocks.path}.{number}.{name}"
            if (owner := owners.setdefault(id(layer.weight), path)) != path:
                raise ValueError(f"Cannot quantize {path}: it shares its weight with {owner}.")


def _require_listed_layers(blocks: Blocks, listed: list[list[str]] | None) -> None:
    """Blocks may differ, so one that has the layer is enough."""
    known = {name for block in blocks.modules for name in linear_layers(block)}
    for name in (name for names in listed or () for name in names if name not in known):
        raise ValueError(f"modules_in_block_to_quantize names {name}, and no block has such a linear layer.")


def _round_block(block: nn.Module, path: str, calls: list[Call], settings: Any) -> dict[str, PackedWeight]:
    """The layers stay dense for now, with the values of their packed weights."""
    packed, zero_offset = {}, ZERO_OFFSETS[packing_of(settings)]
    for stage in stages(block, calls[0], settings):
        solvers = {name: LayerSolver(f"{path}.{name}", layer, settings, zero_offset) for name, layer in stage.items()}
        with ExitStack() as hooks:
            for name, layer in stage.items():
                hooks.enter_context(layer.register_forward_pre_hook(solvers[name].observe))
            for call in calls:
                call.run(block)
        for name, layer in stage.items():
            packed[name] = solvers.pop(name).solve()
            matrix_of(layer).copy_(packed[name].dequantize(torch.float32).T)
    return packed


def _replace_layers(block: nn.Module, packed: dict[str, PackedWeight]) -> None:
    for path, weight in packed.items():
        parent, _, name = path.rpartition(".")
        layer = QuantizedLinear(weight).eval()
        layer.dense_dtype = matrix_of(block.get_submodule(path)).dtype
        setattr(block.get_submodule(parent), name, layer)
