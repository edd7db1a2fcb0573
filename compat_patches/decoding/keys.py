"""Which steps can share a graph."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from .batch import Batch
from .frontend import Frontend
from .kv_cache import KVCache


def completed(batch: Batch, cache: KVCache) -> Batch:
    """With its defaults filled in. The attention kernel trusts these sizes."""
    (sequences, width), lengths, mask = batch.tokens.shape, cache.lengths, batch.mask
    counts = [width] * sequences if batch.counts is None else batch.counts
    if not sequences == len(lengths) == len(counts) or min(counts) < 0 or max(counts) > width:
        raise ValueError(f"{sequences} rows of {width} tokens cannot add {list(counts)} to {len(lengths)} sequences.")
    if mask is not None and (len(mask) != sequences or mask.shape[1] < max(map(sum, zip(lengths, counts)))):
        raise ValueError(f"A mask of {tuple(mask.shape)} does not cover {lengths} tokens and {list(counts)} more.")
    positions, device = batch.positions, batch.tokens.device
    if positions is None and min(lengths) == max(lengths):  # a copy from the host would wait for the GPU
        positions = torch.arange(lengths[0], lengths[0] + width, device=device).expand(sequences, -1)
    elif positions is None:
        positions = torch.tensor(lengths, device=device)[:, None] + torch.arange(width, device=device)
    return batch._replace(counts=counts, positions=positions)


def key_of(batch: Batch, cache: KVCache, frontend: Frontend) -> Hashable:
    """Equal for the steps that one graph can replay, as long as the model stays the same."""
    shapes, tensors = batch.padded_shapes(), batch.tensors()
    if batch.padded_width == 0:  # one such step takes any number of sequences and tokens
        shapes = {name: shape[:-2] for name, shape in shapes.items()}
    inputs = tuple((name, shapes[name], tensor.dtype) for name, tensor in tensors.items())
    settings = tuple((name, repr(value)) for name, value in batch.extras.items() if name not in tensors)
    autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else None
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None) or matmul.allow_tf32  # the first from torch 2.9
    return inputs, settings, autocast, precision, cache.spec(), tuple(frontend.cache_classes(cache))
