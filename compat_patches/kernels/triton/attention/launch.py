"""Chooses the attention kernel's blocks and splits, and launches it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ...interface import Unavailable
from ..runtime.launcher import device_for, kernel_variant
from ..runtime.memory import readable
from ..runtime.options import launch_options, power_of_two
from .jit import attention_kernel
from .options import Prologue, Scores
from .table import KVTable, LayerSpec

WIDEST_HEAD = 512  # Gemma 4's. It fills a T4's shared memory
_MAX_SPLITS = 32


def obstacle(q: Tensor, k: Tensor, v: Tensor, spec: LayerSpec) -> str | None:
    """Why the kernel cannot take these [rows, heads, width] tensors over such a cache, if so."""
    given = LayerSpec(k.shape[1], k.shape[2], v.shape[2], k.dtype, v.dtype, k.device)
    if given != spec or v.shape[1] != k.shape[1] or q.device != k.device:
        return f"its new keys and values ({given}) are not like those in its cache ({spec})"
    if len({q.dtype, k.dtype, v.dtype}) > 1:
        return f"its queries, keys and values differ in dtype: {q.dtype}, {k.dtype} and {v.dtype}"
    if q.shape[1] % k.shape[1] or q.shape[2] != k.shape[2]:
        return f"its queries {tuple(q.shape[1:])} do not fit its keys {tuple(k.shape[1:])}"
    if any(width % 8 or width > WIDEST_HEAD for width in (k.shape[2], v.shape[2])):
        return f"its heads are {k.shape[2]} and {v.shape[2]} wide, and must be multiples of 8 up to {WIDEST_HEAD}"
    return None


def has_latent_attention(gpu: GpuInfo) -> bool:
    """It does not fit a T4's shared memory, and Triton 3.1 aborts on it for a V100."""
    return gpu.capability >= (8, 0) or gpu.interpreted


def attend(q: Tensor, k: Tensor, v: Tensor, table: KVTable, layer: int, scores: Scores, prologue: Prologue) -> Tensor:
    """Takes [sequences * tokens, heads, width] tensors, appends k and v to the layer's cache, and returns one such."""
    if reason := obstacle(q, k, v, table.layers[layer]):  # the kernel would address memory that is not the cache's
        raise ValueError(f"Cannot attend in layer {layer}: {reason}")
    side = next(each for each in (prologue.gate, prologue.rope_query, q) if each is not None)
    q, side = _readable_by_head(q), _readable_by_head(side)
    k, v = (_readable_by_head(each if each[0].is_contiguous() else each.contiguous()) for each in (k, v))
    (rows, heads, dk), (_, kv_heads, dv) = q.shape, v.shape
    cos, sin = map(readable, prologue.rotary or (q[0, 0], q[0, 0]))
    weights = [readable(norm.weight) if norm else q for norm in prologue.norms or (None, None)]
    positions = readable(prologue.temperature.positions) if prologue.temperature else table.numbers
    extras = (cos, sin, *weights, q if scores.sinks is None else readable(scores.sinks), side, positions)

    device, tokens = device_for(q.device), rows // table.sequences
    if prologue.rope_query is not None and not has_latent_attention(device.gpu):
        raise Unavailable("the kernel for latent attention needs Ampere or later")
    constants = attention_constexprs(q, k, v, side, scores, prologue, tokens, table.page, device.gpu)
    blocks = ceil_div(heads // kv_heads, constants["BLOCK_H"])
    splits = min(ceil_div(2 * device.gpu.multiprocessors, rows * kv_heads * blocks), _MAX_SPLITS)
    grid, out = (rows * kv_heads, blocks, splits), q.new_empty(rows, heads, dk if constants["LATENT"] else dv)
    tensors = (q, k, v, out, device.scratch(q, scratch_floats(grid, constants)), table.numbers.view(q.dtype), *extras)
    numbers = (table.entry_of(layer), cos.shape[-1] if prologue.rotary and len(cos) > 1 else 0, device.hands_over_early)
    for job in jobs(tokens):
        kernel = kernel_variant(attention_kernel, tensors, constants | job)
        device.launch(kernel, grid if job["ATTENDS"] else (grid[0], 1, 1), tensors, numbers)
    return out


def jobs(tokens: int) -> list[dict[str, bool]]:
    """What each launch does, for so many new tokens in a sequence."""
    both = [(True, True)] if tokens == 1 else [(True, False), (False, True)]
    return [{"APPENDS": appends, "ATTENDS": attends} for appends, attends in both]


def scratch_floats(grid: tuple[int, ...], constants: dict[str, Any]) -> int:
    """As `merge_splits` lays it out."""
    programs, splits = grid[0] * grid[1], grid[2]
    records: int = (
        programs * splits * constants["BLOCK_H"] * (constants["BLOCK_DK" if constants["LATENT"] else "BLOCK_DV"] + 4)
    )
    return ceil_div(programs, 16) * 32 + (records if splits > 1 else 0)


def attention_constexprs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    side: Tensor,
    scores: Scores,
    prologue: Prologue,
    tokens: int,
    page: int,
    gpu: GpuInfo,
) -> dict[str, Any]:
    (rows, heads, dk), (_, kv_heads, dv) = q.shape, v.shape
    group = heads // kv_heads
    block_dk, block_dv = max(power_of_two(dk), 16), max(power_of_two(dv), 16)
    # A turn of the loop holds BLOCK_T keys and values in shared memory. Before Ampere, its products need more of that.
    # Few rows fill the card only if they are split finely. Many gain from longer turns, where there is room.
    is_old, is_long = gpu.capability < (8, 0), gpu.capability[0] == 9 and rows * kv_heads > 32
    most_bytes, most_tokens = (8 << 10, 64) if is_old else (64 << 10, 128) if is_long else (32 << 10, 64)
    block_t = min(max(most_bytes // ((block_dk + block_dv) * q.element_size()), 16), most_tokens)
    temperature, is_latent = prologue.temperature, prologue.rope_query is not None
    if is_latent and gpu.capability[0] == 9:  # all heads share one narrow stream of tokens
        block_t = max(block_t, 64 // q.element_size())
    return {
        "Q_STRIDE": q.stride(0),
        "K_STRIDE": k.stride(0),
        "V_STRIDE": v.stride(0),
        "SIDE_STRIDE": side.stride(0),
        "Q_HEAD": q.stride(1),
        "SIDE_HEAD": side.stride(1),
        "TOKENS": tokens,
        "PAGE": page,
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DK": dk,
        "DV": dv,
        "SCALE": scores.scale,
        "SOFTCAP": scores.softcap,
        "SINKS": scores.sinks is not None,
        "BETA": temperature.beta if temperature else 0.0,
        "PERIOD": temperature.period if temperature else 0,
        "GATED": prologue.gate is not None,
        "LATENT": is_latent,
        **prologue.constexprs(),
        "BLOCK_H": min(power_of_two(group), 8 if is_latent and rows * kv_heads <= 4 else 16),
        "BLOCK_DK": block_dk,
        "BLOCK_DV": block_dv,
        "BLOCK_T": 1 << block_t.bit_length() - 1,
        "SHORTEST": most_tokens,  # tokens that a split needs to repay the merge
        "PRELOADS": gpu.has_pdl and not is_long and not is_latent,
        **launch_options(4 if is_old else 8, gpu.has_pdl, stages=1 if is_old else 2),
    }


def _readable_by_head(heads: Tensor) -> Tensor:
    """They may be slices of one launch's output."""
    if heads.stride(2) == 1 and heads.data_ptr() % 16 == 0:
        return heads
    return heads.clone(memory_format=torch.contiguous_format)
