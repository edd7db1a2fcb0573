"""The attention kernel's entry in the registry."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..ops.norm import RmsNorm
from ..runtime.compiled import CompiledKernel
from ..runtime.options import half_dtypes
from ..runtime.registry import register
from ..runtime.trial import Trial
from .jit import attention_kernel
from .launch import WIDEST_HEAD, Prologue, Scores, attention_constexprs, jobs, scratch_floats
from .table import KVTable, LayerCache


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    """Llama's heads over both kinds of cache, and the widest heads with every option."""
    for dtype in half_dtypes(gpu):
        for width, tokens, page in [(WIDEST_HEAD, 1, 0), *[(128, 1, 0), (128, 4, 16)] * (dtype is torch.float16)]:
            head, is_wide = torch.empty(width, device="meta"), width == WIDEST_HEAD
            q, k = (torch.empty(16, heads, width, dtype=dtype, device="meta") for heads in (8, 2))
            scores = Scores(width**-0.5, 2.0, head) if is_wide else Scores(width**-0.5)
            prologue = Prologue((RmsNorm(head, 1e-6, 1.0),) * 2 if is_wide else None, (head, head))
            constants = attention_constexprs(q, k, k, scores, prologue, tokens, page, gpu)
            for job in jobs(tokens):
                yield CompiledKernel(attention_kernel, [dtype] * 4 + [torch.float32] + [dtype] * 6, constants | job)


@register(attention_kernel, _examples)
def _check(trial: Trial) -> None:
    """Two sequences in swapped blocks: one long enough to be split, and a short one with padding."""
    c, dtype = trial.constexprs, trial.dtypes[0]
    tokens, kv_heads, heads, dk, dv = c["TOKENS"], c["KV_HEADS"], c["KV_HEADS"] * c["GROUP"], c["DK"], c["DV"]
    lengths, counts, rows = [c["SHORTEST"] + 9, 5], [tokens, max(tokens - 1, 1)], 2 * tokens
    size = c["PAGE"] or lengths[0] + tokens
    each = ceil_div(lengths[0] + tokens, size)
    blocks, mask = torch.arange(2 * each).flip(0).view(2, each), torch.arange(each * size) >= torch.tensor([[0], [2]])

    shapes = {"Q_STRIDE": (heads, dk), "K_STRIDE": (kv_heads, dk), "V_STRIDE": (kv_heads, dv)}
    strided = [trial.normal(rows, c[name] + n * width, dtype=dtype) for name, (n, width) in shapes.items()]
    q, k, v = (own.as_strided((rows, n, d), (c[name], d, 1)) for own, (name, (n, d)) in zip(strided, shapes.items()))
    angles = trial.normal(rows, max(c["ROTARY"], 8), dtype=torch.float32)
    cos, sin = angles.cos().to(trial.dtypes[6]), angles.sin().to(trial.dtypes[7])
    q_gain, k_gain, sinks = (trial.normal(n, dtype=own) for n, own in zip((dk, dk, heads), trial.dtypes[8:]))
    queries, new_keys = (_prologue(own, gain, cos, sin, c).to(dtype) for own, gain in ((q, q_gain), (k, k_gain)))

    # Each sequence's keys and values as they must be afterwards.
    keys, values = (trial.normal(2, kv_heads, each * size, width, dtype=dtype, scale=0.5) for width in (dk, dv))
    before = [keys.clone(), values.clone()]
    for sequence, (length, count) in enumerate(zip(lengths, counts)):
        for whole, new in ((keys, new_keys), (values, v)):
            whole[sequence, :, length : length + count] = new[sequence * tokens :][:count].transpose(0, 1)
    stored = [trial.put(_paged(own, size)) for own in (before if c["APPENDS"] else (keys, values))]
    cache = LayerCache(stored[0], stored[1])
    table, places = KVTable({0: cache.spec}, 2, c["PAGE"], trial.device), (trial.put(blocks), trial.put(mask))
    table.point_at({0: cache}, *places)
    table.set_lengths(lengths, counts, blocks[:, 0].tolist())

    grid = (rows * kv_heads, *((ceil_div(c["GROUP"], c["BLOCK_H"]), 2) if c["ATTENDS"] else (1, 1)))
    out = trial.output(rows, heads, dv, dtype=dtype)
    scratch = trial.output(scratch_floats(grid, c), dtype=torch.float32)
    tensors = (*strided, out, scratch, table.numbers.view(dtype), cos, sin, q_gain, k_gain, sinks)
    trial.launch(grid, tensors, (table.entry_of(0), cos.shape[1]))
    trial.expect(cache.keys, _paged(keys, size))
    trial.expect(cache.values, _paged(values, size), slack=0)
    for sequence, (length, count) in enumerate(zip(lengths, counts)) if c["ATTENDS"] else ():
        visible = mask[sequence] & (torch.arange(each * size) <= length + torch.arange(count)[:, None])
        own = slice(sequence * tokens, sequence * tokens + count)
        trial.expect(out[own], _attention(queries[own], keys[sequence], values[sequence], visible, sinks, c), slack=4)


def _prologue(heads: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, c: dict[str, Any]) -> Tensor:
    x, n = heads.double(), c["ROTARY"]
    if c["NORM"]:
        x = x * (x.square().mean(-1, keepdim=True) + c["NORM_EPS"]).rsqrt() * (gain.double() + c["NORM_OFFSET"])
    turned = torch.cat([-x[..., n // 2 : n], x[..., : n // 2]], -1)
    return torch.cat([x[..., :n] * cos[:, None, :n] + turned * sin[:, None, :n], x[..., n:]], -1)


def _attention(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor, c: dict[str, Any]) -> Tensor:
    keys, values = (each.double().repeat_interleave(c["GROUP"], 0) for each in (keys, values))
    scores = torch.einsum("qhd,htd->qht", q.double(), keys) * c["SCALE"]
    scores = c["SOFTCAP"] * (scores / c["SOFTCAP"]).tanh() if c["SOFTCAP"] else scores
    sink = (sinks.double() if c["SINKS"] else torch.full(sinks.shape, -torch.inf)).expand(scores.shape[:2])
    weights = torch.cat([scores.masked_fill(~visible[:, None], -torch.inf), sink[..., None]], -1).softmax(-1)
    return torch.einsum("qht,htd->qhd", weights[..., :-1], values)


def _paged(sequences: Tensor, size: int) -> Tensor:
    """[sequences, heads, tokens, width] as blocks of `size` tokens, last to first."""
    return torch.unflatten(sequences, 2, (-1, size)).transpose(1, 2).flatten(0, 1).flip(0)
