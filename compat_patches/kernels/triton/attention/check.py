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
from .launch import WIDEST_HEAD, attention_constexprs, has_latent_attention, jobs, scratch_floats
from .options import Prologue, Rotation, Scores, Temperature
from .table import KVTable, LayerCache


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    """Llama's heads over both kinds of cache, the widest heads with every option, and latent attention."""

    def variants(
        dtype: torch.dtype, dk: int, dv: int, scores: Scores, prologue: Prologue, tokens: int = 1, page: int = 0
    ) -> Iterator[CompiledKernel]:
        q, k, v, side = (
            torch.empty(16, *shape, dtype=dtype, device="meta") for shape in ((8, dk), (2, dk), (2, dv), (8, dv))
        )
        constants = attention_constexprs(q, k, v, side, scores, prologue, tokens, page, gpu)
        dtypes = [dtype] * 4 + [torch.float32] + [dtype] * 7 + [torch.int64]
        return (CompiledKernel(attention_kernel, dtypes, constants | job) for job in jobs(tokens))

    wide, usual, narrow = (torch.empty(width, device="meta") for width in (WIDEST_HEAD, 128, 64))
    norm = RmsNorm(wide, 1e-6, 1.0)
    for tokens, page in ((1, 0), (4, 16)):
        yield from variants(torch.float16, 128, 128, Scores(128**-0.5), Prologue(None, (usual, usual)), tokens, page)
    every_option = Prologue((norm, norm), (wide, wide), Rotation(), True, Temperature(0.1, 16, wide), gate=wide)
    for dtype in half_dtypes(gpu):
        yield from variants(dtype, WIDEST_HEAD, WIDEST_HEAD, Scores(WIDEST_HEAD**-0.5, 2.0, wide), every_option)
    latent = Prologue((None, norm), (narrow, narrow), Rotation("twice", True), rope_query=narrow)
    if has_latent_attention(gpu):
        yield from variants(half_dtypes(gpu)[-1], WIDEST_HEAD, 64, Scores(1 / 16), latent)


@register(attention_kernel, _examples)
def _check(trial: Trial) -> None:
    """Two sequences in swapped blocks: one long enough to be split, and a short one with padding."""
    c, dtype = trial.constexprs, trial.dtypes[0]
    tokens, kv_heads, heads, dk, dv = c["TOKENS"], c["KV_HEADS"], c["KV_HEADS"] * c["GROUP"], c["DK"], c["DV"]
    lengths, counts, rows = [c["SHORTEST"] + 9, 5], [tokens, max(tokens - 1, 1)], 2 * tokens
    size = c["PAGE"] or lengths[0] + tokens
    each = ceil_div(lengths[0] + tokens, size)
    blocks, mask = torch.arange(2 * each).flip(0).view(2, each), torch.arange(each * size) >= torch.tensor([[0], [2]])

    def strided(stride: int, count: int, head: int, width: int) -> tuple[Tensor, Tensor]:
        memory = trial.normal(rows, stride + count * head + width, dtype=dtype)
        return memory, memory.as_strided((rows, count, width), (stride, head, 1))

    memories, (q, k, v, side) = zip(
        strided(c["Q_STRIDE"], heads, c["Q_HEAD"], dk),
        strided(c["K_STRIDE"], kv_heads, dk, dk),
        strided(c["V_STRIDE"], kv_heads, dv, dv),
        strided(c["SIDE_STRIDE"], heads, c["SIDE_HEAD"], dv),
    )
    columns = c["ROTARY"] // (2 if c["TABLES"] == "pairs" else 1)
    angles, positions = trial.normal(rows, columns or 8, dtype=torch.float32), torch.arange(rows) * c["PERIOD"] * 3 // 2
    cos, sin = angles.cos().to(trial.dtypes[6]), angles.sin().to(trial.dtypes[7])
    q_gain, k_gain, sinks = (trial.normal(n, dtype=own) for n, own in zip((dk, dk, heads), trial.dtypes[8:]))

    def prepared(x: Tensor, norm: str, gain: Tensor, rotates: bool) -> Tensor:
        x = x.double() * ((x.double().square().mean(-1, keepdim=True) + c["NORM_EPS"]).rsqrt() if norm else 1)
        x = x * (gain.double() + c["NORM_OFFSET"]) if norm == "weighted" else x
        rotation = Rotation(c["TABLES"], c["READS_PAIRS"], c["WRITES_PAIRS"])
        return (rotation(x, cos[:, None], sin[:, None]) if rotates and columns else x).to(dtype)

    is_latent = c["LATENT"]
    queries = prepared(q, c["Q_NORM"], q_gain, not is_latent).double()
    new_keys, new_values = prepared(k, c["K_NORM"], k_gain, not is_latent), prepared(v, c["V_NORM"], k_gain, is_latent)
    if is_latent:
        queries = torch.cat([queries, prepared(side, "", q_gain, True).double()], -1)
    if c["PERIOD"]:
        queries *= Temperature(c["BETA"], c["PERIOD"], positions).factors()[:, None, None]

    # Each sequence's keys and values as they must be afterwards.
    keys, values = (trial.normal(2, kv_heads, each * size, width, dtype=dtype, scale=0.5) for width in (dk, dv))
    before = [keys.clone(), values.clone()]
    for sequence, (length, count) in enumerate(zip(lengths, counts)):
        for whole, new in ((keys, new_keys), (values, new_values)):
            whole[sequence, :, length : length + count] = new[sequence * tokens :][:count].transpose(0, 1)
    stored = [trial.put(_paged(own, size)) for own in (before if c["APPENDS"] else (keys, values))]
    cache = LayerCache(stored[0], stored[1])
    table, places = KVTable({0: cache.spec}, 2, c["PAGE"], trial.device), (trial.put(blocks), trial.put(mask))
    table.point_at({0: cache}, *places)
    table.set_lengths(lengths, counts, blocks[:, 0].tolist())

    grid = (rows * kv_heads, *((ceil_div(c["GROUP"], c["BLOCK_H"]), 2) if c["ATTENDS"] else (1, 1)))
    out = trial.output(rows, heads, dk if is_latent else dv, dtype=dtype)
    scratch = trial.output(scratch_floats(grid, c), dtype=torch.float32)
    tensors = (*memories[:3], out, scratch, table.numbers.view(dtype), cos, sin, q_gain, k_gain, sinks)
    trial.launch(grid, (*tensors, memories[3], positions), (table.entry_of(0), cos.shape[1], 1))
    trial.expect(cache.keys, _paged(keys, size))
    trial.expect(cache.values, _paged(values, size), slack=bool(is_latent or c["V_NORM"]))
    if is_latent:
        keys, values = torch.cat([keys, values], -1), keys
    for sequence, (length, count) in enumerate(zip(lengths, counts)) if c["ATTENDS"] else ():
        visible = mask[sequence] & (torch.arange(each * size) <= length + torch.arange(count)[:, None])
        own = slice(sequence * tokens, sequence * tokens + count)
        exact = _attention(queries[own], keys[sequence], values[sequence], visible, sinks, c)
        trial.expect(out[own], exact * side[own].double().sigmoid() if c["GATED"] else exact, slack=4)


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
