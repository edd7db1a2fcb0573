"""How a step of several tokens is padded.

A graph is of use while Python takes longer to launch a step than the GPU takes to run it. Up to that number of tokens,
padding cannot make a step slower than the eager one. Beyond, it would, so the step runs unpadded and without a graph.
"""

from __future__ import annotations

import math

import torch
from torch import nn

from ..graphs.shadow import modules_outside_experts
from ..kernels.device import GpuInfo, gpu_info
from ..layers.moe import has_packed_experts
from .batch import Batch, bucket, width_bucket
from .kv_cache import KVCache

_LAUNCHING_A_LAYER, _CHECKING_AN_EXPERT = 0.4e-3, 2e-6  # seconds, on a fast processor
_LAYERS_FOR_A_BLOCK_OF_EXPERTS = 2  # its router and its launches take as long
# The multiply-adds a second of one multiprocessor's tensor cores, in 16 bits. Cards for the desktop have the least.
_RATES, _LEAST_RATE = {(8, 0): 1.1e12, (9, 0): 2.25e12, (10, 0): 2.25e12}, 0.4e12
_FLOAT32_SLOWDOWN = 8
_ACTIVE_SHARE, _MOST_ACTIVE = 1 / 4, 16  # of a block's experts, the first as in Mixtral
LONGEST_PROMPT = 16384  # beyond, attention outweighs all that is fused, and torch's own kernels for it are faster
# A graph keeps the memory that its tokens need. A large model has a budget for more than these.
_MOST_TOKENS, _WEIGHT_BYTES_FOR_A_TOKEN = 1024, 3 << 20
_GPU_BOUND_TOKENS = 1024  # from here on, a replay's time grows with its width


def padded_widths(batch: Batch, host_bound: int) -> list[int]:
    """The graphs that may serve it, the narrowest first. [0] for none."""
    sequences, own = bucket(len(batch.tokens)), width_bucket(batch.tokens.shape[1])
    return [width for width in (own, 2 * own) if sequences * width <= host_bound] or [0]


def is_costly_to_double(batch: Batch) -> bool:
    """Whether a graph of twice this padded batch's width would take much longer."""
    return len(batch.tokens) * (batch.padded_width or 0) >= _GPU_BOUND_TOKENS


def host_bound_tokens(model: nn.Module, cache: KVCache) -> int:
    keys = next(iter(cache.layers.values())).keys
    gpu = gpu_info(keys.device)
    if not isinstance(gpu, GpuInfo):
        return 0
    rate = gpu.multiprocessors * _RATES.get(gpu.capability, _LEAST_RATE)
    rate /= _FLOAT32_SLOWDOWN if keys.dtype is torch.float32 else 1
    modules = [module for _, module in modules_outside_experts(model)]
    blocks = [len(module._modules) for module in modules if has_packed_experts(module)]
    layers = len(cache.layers) + sum(state.dim() == 4 for state in cache.states())  # a recurrent one has one memory
    layers += len(blocks) * _LAYERS_FOR_A_BLOCK_OF_EXPERTS
    seconds = layers * _LAUNCHING_A_LAYER + sum(blocks) * _CHECKING_AN_EXPERT
    affordable = torch.cuda.memory_allocated(keys.device) // _WEIGHT_BYTES_FOR_A_TOKEN if blocks and keys.is_cuda else 0
    return min(int(seconds * rate / max(sum(map(_multiply_adds, modules)), 1)), max(_MOST_TOKENS, affordable))


def _multiply_adds(module: nn.Module) -> float:
    """For one token."""
    if has_packed_experts(module):
        active = min(_ACTIVE_SHARE * len(module._modules), _MOST_ACTIVE)
        return active * sum(map(_multiply_adds, next(module.children()).children()))
    if hasattr(type(module), "packed_weight"):  # auto-gptq spells them without the underscore
        sizes = (
            getattr(module, f"{end}_features", None) or getattr(module, f"{end}features", 0) for end in ("in", "out")
        )
        return math.prod(sizes)
    return 0 if isinstance(module, nn.Embedding) else sum(each.numel() for each in module.parameters(recurse=False))
