"""GPTQ over a whole model. Each block is calibrated on the outputs of the quantized blocks before it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from compat_patches.engine.messages import warn_once
from compat_patches.quantizing.block import replace_layers, round_block
from compat_patches.quantizing.linears import stacked_weights
from compat_patches.quantizing.recipe import Recipe

from .blocks import Blocks
from .calibration_data import Batch, batch_of
from .gate_up import cut_in_halves
from .placement import on_best_device, return_freed_memory, working_dtype
from .replay import Replay

Opener = Callable[[nn.Module], dict[str, Tensor]]
_PROBE_TOKENS = 8


@torch.no_grad()
def quantize_blocks(
    model: Any, blocks: Blocks, batches: list[Batch], recipe: Recipe, open_block: Opener = lambda block: {}
) -> None:
    """With no batches, it rounds to nearest.

    `open_block` makes a block dense when its turn comes, and returns the `updates` that `round_block` is to keep.
    """
    probes = batches or [batch_of(torch.arange(_PROBE_TOKENS)[None])]
    replays = [Replay(model.eval(), blocks.modules, batch) for batch in probes]
    for path, block in tqdm(list(blocks.named()), desc=f"Quantizing {blocks.path}", unit="block"):
        updates = open_block(block)
        for name in stacked_weights(block):
            warn_once(f"{name} stays unquantized, because it is a stack of matrices that we cannot separate.")
        with on_best_device(block) as device:
            cut_in_halves(block, updates)
            with working_dtype(block, device) as dtype:
                calls = [replay.arguments(device, dtype) for replay in replays]
                runs = [partial(call.run, block) for call in calls]
                packed = round_block(block, path, recipe, runs[0], runs if batches else [], updates)
                for replay, call in zip(replays, calls):
                    replay.advance(call)
            replace_layers(block, packed)
        return_freed_memory()
