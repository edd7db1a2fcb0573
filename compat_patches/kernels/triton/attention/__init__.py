"""Launches the decoding attention kernel, and writes the table from which it learns where the cache is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..ops.norm import RmsNorm
from ..runtime.launcher import device_for, kernel_variant
from ..runtime.memory import readable
from ..runtime.options import launch_options, power_of_two
from .jit import decode_attention_kernel

NO_WINDOW = 1 << 30
WIDEST_HEAD = 512  # Gemma 4's. It fills a T4's shared memory
_MOST_SPLITS = 32
_HEADER, _ENTRY = 3, 5  # numbers in the table


class KvBuffer(NamedTuple):
    """One layer's cache. Both tensors are contiguous [sequences, heads, capacity, width]."""

    keys: Tensor
    values: Tensor
    first_kept: int  # the position of the token at index 0
    window: int  # how many tokens a query sees, itself included


class KvTable:
    """int64 numbers on one GPU. An address is kept as its distance from the table, in units of 16 bytes.

    header          the new token's position; the padding mask's address and its length
    for each layer  the addresses of its keys and values, their capacity, `first_kept` and `window`
    """

    def __init__(self, layers: int, device: torch.device) -> None:
        self.numbers = torch.zeros(_HEADER + _ENTRY * layers, dtype=torch.int64, device=device)
        self.position = self.numbers[0]

    def point_at(self, buffers: Mapping[int, KvBuffer], unpadded: Tensor, position: int) -> None:
        """`unpadded` is a bool for each sequence and position. The caller keeps it and the buffers alive."""
        base = self.numbers.data_ptr()
        numbers = [
            position,
            (unpadded.data_ptr() - base) // 16,
            unpadded.shape[1],
            *[0] * (len(self.numbers) - _HEADER),
        ]
        for layer, (keys, values, first_kept, window) in buffers.items():
            entry, distances = _HEADER + _ENTRY * layer, [(each.data_ptr() - base) // 16 for each in (keys, values)]
            numbers[entry : entry + _ENTRY] = [*distances, keys.shape[2], first_kept, window]
        self.numbers.copy_(torch.tensor(numbers, device="cpu"))


class Scores(NamedTuple):
    """How products become weights. `sinks` has one more score for each head, which takes weight and gives no value."""

    scale: float
    softcap: float = 0.0
    sinks: Tensor | None = None


class Prologue(NamedTuple):
    """What is done to q and k first. cos and sin are [sequences or 1, n], and turn the first n elements of a head."""

    norms: tuple[RmsNorm, RmsNorm] | None = None  # which differ in their weights only
    rotary: tuple[Tensor, Tensor] | None = None


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, table: KvTable, layer: int, scores: Scores, prologue: Prologue
) -> Tensor:
    """Takes [sequences, heads, width] tensors, appends k and v to the layer's cache, and returns such a tensor."""
    q, k, v = map(_readable_by_sequence, (q, k, v))
    (sequences, heads, _), (_, kv_heads, dv) = q.shape, v.shape
    cos, sin = map(readable, prologue.rotary or (q[0, 0], q[0, 0]))
    weights = [readable(norm.weight) for norm in prologue.norms] if prologue.norms else [q, q]
    extras = (cos, sin, *weights, q if scores.sinks is None else readable(scores.sinks))

    device = device_for(q.device)
    constants = attention_constexprs(q, v, scores, prologue, device.gpu)
    constants.update(Q_STRIDE=q.stride(0), K_STRIDE=k.stride(0), V_STRIDE=v.stride(0))

    blocks = ceil_div(heads // kv_heads, constants["BLOCK_H"])
    programs = sequences * kv_heads * blocks
    splits = min(ceil_div(2 * device.gpu.multiprocessors, programs), _MOST_SPLITS)
    floats = ceil_div(programs, 16) * 32 + programs * splits * constants["BLOCK_H"] * (constants["BLOCK_DV"] + 4)
    out = q.new_empty(sequences, heads, dv)
    tensors = (q, k, v, out, device.scratch(q, floats), table.numbers.view(q.dtype), *extras)
    rotary_stride = cos.shape[-1] if prologue.rotary and len(cos) > 1 else 0
    kernel, grid = kernel_variant(decode_attention_kernel, tensors, constants), (sequences * kv_heads, blocks, splits)
    device.launch(kernel, grid, tensors, (_HEADER + _ENTRY * layer, rotary_stride))
    return out


def attention_constexprs(q: Tensor, v: Tensor, scores: Scores, prologue: Prologue, gpu: GpuInfo) -> dict[str, Any]:
    (sequences, heads, dk), (_, kv_heads, dv) = q.shape, v.shape
    group = heads // kv_heads
    block_dk, block_dv = max(power_of_two(dk), 16), max(power_of_two(dv), 16)
    # A turn of the loop holds BLOCK_T keys and values in shared memory. Before Ampere, its products need more of that.
    # Few sequences fill the card only if they are split finely. Many gain from longer turns, where there is room.
    is_old, is_long = gpu.capability < (8, 0), gpu.capability[0] == 9 and sequences * kv_heads > 32
    most_bytes, most_tokens = (8 << 10, 64) if is_old else (64 << 10, 128) if is_long else (32 << 10, 64)
    block_t = min(max(most_bytes // ((block_dk + block_dv) * q.element_size()), 16), most_tokens)
    norm = prologue.norms[0] if prologue.norms else None
    return {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DK": dk,
        "DV": dv,
        "SCALE": scores.scale,
        "SOFTCAP": scores.softcap,
        "SINKS": scores.sinks is not None,
        "ROTARY": prologue.rotary[0].shape[-1] if prologue.rotary else 0,
        "NORM": norm is not None,
        "NORM_EPS": norm.eps if norm else 0.0,
        "NORM_OFFSET": norm.offset if norm else 0.0,
        "BLOCK_H": min(power_of_two(group), 16),
        "BLOCK_DK": block_dk,
        "BLOCK_DV": block_dv,
        "BLOCK_T": 1 << block_t.bit_length() - 1,
        "SHORTEST": most_tokens,  # tokens that a split needs to repay the merge
        "MOST_SPLITS": _MOST_SPLITS,
        **launch_options(4 if is_old else 8, gpu.has_pdl, stages=1 if is_old else 2),
    }


def _readable_by_sequence(heads: Tensor) -> Tensor:
    """q, k and v may be slices of one launch's output."""
    if heads[0].is_contiguous() and heads.data_ptr() % 16 == 0:
        return heads
    return heads.clone(memory_format=torch.contiguous_format)
