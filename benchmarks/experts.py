"""One MoE block of Qwen1.5-MoE-A2.7B's shape with its router and shared expert: wall time, as `generate` pays it."""

from __future__ import annotations

import argparse
import copy
import functools
import os
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from transformers import Qwen2MoeConfig
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeSparseMoeBlock

import compat_patches
from compat_patches.patches.transformers.moe.unfuse import unfuse_experts

from . import contenders
from .timing import capture, machine, replay_microseconds, use_capturable_stream, wall_seconds

TOKENS = (1, 16, 512)


def dense_block(dtype: torch.dtype, implementation: str = "eager") -> nn.Module:
    config = Qwen2MoeConfig()  # its defaults are that model's sizes
    config._experts_implementation_internal = implementation
    with torch.device("cuda"):
        block = Qwen2MoeSparseMoeBlock(config).to(dtype).eval()
    for parameter in block.parameters():
        parameter.normal_(std=0.02)
    return block


def quantized_block(build: Callable[[int, int], contenders.Built]) -> nn.Module:
    block, layer_for = dense_block(torch.float16), functools.cache(build)
    unfuse_experts(nn.Sequential(block))
    for expert in (*block.experts, block.shared_expert):
        for name, child in expert.named_children():
            if isinstance(child, nn.Linear):
                setattr(expert, name, copy.deepcopy(layer_for(child.in_features, child.out_features)[0]))
    return block.eval()


def field() -> Iterator[tuple[str, nn.Module, bool]]:
    """Name, block, and whether the patches are on."""
    if isinstance(dense_block(torch.float16).experts, nn.ModuleList):  # transformers 4
        yield "Loop, fp16", dense_block(torch.float16), False
        yield "Loop, AutoAWQ", quantized_block(contenders.awq), False
    else:
        for implementation in ("grouped_mm", "batched_mm"):
            yield f"bf16, `{implementation}`", dense_block(torch.bfloat16, implementation), False
    for ours in contenders.ours():
        yield ours.name, quantized_block(ours.build), True


def wall_microseconds(block: nn.Module, inputs: list[Tensor]) -> float:
    rounds = [wall_seconds(lambda: [block(x) for x in inputs]) for _ in range(8)]
    return statistics.median(rounds[1:]) / len(inputs) * 1e6


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{machine()}\n\n| Microseconds, by tokens | {' | '.join(map(str, TOKENS))} |\n{'|---' * (len(TOKENS) + 1)}|")
    use_capturable_stream()
    torch.manual_seed(0)
    for name, block, patched in field():
        # Before 0.2.9, AutoAWQ's layers need the patch for an expert that gets no tokens.
        os.environ["COMPAT_PATCHES_DISABLE"] = "" if patched else "transformers.*,triton.*,*.fast-kernel"
        compat_patches.apply()
        dtype = block.gate.weight.dtype
        inputs = [[torch.randn(1, tokens, 2048, device="cuda", dtype=dtype) for _ in range(10)] for tokens in TOKENS]
        times = {name: [wall_microseconds(block, each) for each in inputs]}
        if patched:
            graphs = [capture([functools.partial(block, x) for x in each]) for each in inputs]
            times[f"{name}, as a CUDA graph"] = [replay_microseconds(graph) / 10 for graph in graphs]
        for label, row in times.items():
            print(f"| {label} | {' | '.join(f'{time:,.0f}' for time in row)} |", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
