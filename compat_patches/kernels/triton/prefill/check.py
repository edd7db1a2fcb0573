"""The prefill kernels' entries in the registry."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..attention import Prologue, Rotation, Scores
from ..attention.table import KVTable, LayerCache
from ..ops.norm import RmsNorm
from ..runtime.compiled import CompiledKernel
from ..runtime.options import half_dtypes
from ..runtime.registry import register
from ..runtime.trial import Trial
from .jit import append_kernel, prefill_kernel
from .launch import WIDEST_HEAD, constexprs


def _examples(gpu: GpuInfo) -> Iterator[tuple[CompiledKernel, CompiledKernel]]:
    """Llama's heads, and the widest over a paged cache with every option."""
    for dtype, width, page in ((torch.float16, 128, 0), (half_dtypes(gpu)[-1], WIDEST_HEAD, 16)):
        head = torch.empty(width, device="meta")
        q, k = (torch.empty(16, heads, width, dtype=dtype, device="meta") for heads in (2, 1))
        scores = Scores(width**-0.5, 2.0, head) if page else Scores(width**-0.5)
        prologue = Prologue((RmsNorm(head, 1e-6, 1.0),) * 2 if page else None, (head, head))
        prologue = prologue._replace(rotation=Rotation("twice", True, True), norms_values=True) if page else prologue
        appending, attending = constexprs(q, k, k, scores, prologue, page, gpu)
        yield (
            CompiledKernel(append_kernel, [dtype] * 6, appending),
            CompiledKernel(prefill_kernel, [dtype] * 7, attending),
        )


class _Sample:
    """Two sequences in swapped blocks: one with a past longer than its window, and a short one with padding."""

    def __init__(self, trial: Trial, past: int) -> None:
        c, self._trial = trial.constexprs, trial
        self.tokens, self.window = c["BLOCK_M"] + 3, c["BLOCK_M"] + past - 9
        self.lengths, self.counts = [past, 0], [self.tokens, 5]
        self._size = c["PAGE"] or past + self.tokens
        self.positions = torch.arange(ceil_div(past + self.tokens, self._size) * self._size)
        self.mask = self.positions >= torch.tensor([[0], [2]])
        shape = (2, c["KV_HEADS"], len(self.positions))
        self.keys, self.values = (
            trial.normal(*shape, c[width], dtype=trial.dtypes[0], scale=0.5) for width in ("DK", "DV")
        )

        self.cache = LayerCache(trial.put(self.paged(self.keys)), trial.put(self.paged(self.values)), self.window)
        blocks = torch.arange(len(self.cache.keys)).flip(0).view(2, -1)
        self.table, self._places = (
            KVTable({0: self.cache.spec}, 2, c["PAGE"], trial.device),
            [*map(trial.put, (blocks, self.mask))],
        )
        self.table.point_at({0: self.cache}, *self._places)
        self.table.set_lengths(self.lengths, self.counts, blocks[:, 0].tolist())
        columns = c["ROTARY"] // (2 if c["TABLES"] == "pairs" else 1)
        angles = trial.normal(2 * self.tokens, columns or 8, dtype=torch.float32)
        self._cos, self._sin = angles.cos().to(trial.dtypes[3]), angles.sin().to(trial.dtypes[4])
        self._gain = trial.normal(c["DK"], dtype=trial.dtypes[5])

    def heads(self, stride: int, count: int, width: int) -> tuple[Tensor, Tensor]:
        """The memory, and its [sequences, tokens, heads, width] view."""
        memory = self._trial.normal(2 * self.tokens, stride + count * width, dtype=self._trial.dtypes[0])
        return memory, memory.as_strided((2, self.tokens, count, width), (self.tokens * stride, stride, width, 1))

    def prepared(self, heads: Tensor, norm: str, rotates: bool = True) -> Tensor:
        c, x = self._trial.constexprs, heads.double()
        x = x / (x.square().mean(-1, keepdim=True) + c["NORM_EPS"]).sqrt() if norm else x
        x = x * (self._gain.double() + c["NORM_OFFSET"]) if norm == "weighted" else x
        if rotates and c["ROTARY"]:
            tables = (table.view(2, self.tokens, 1, -1) for table in (self._cos, self._sin))
            x = Rotation(c["TABLES"], c["READS_PAIRS"], c["WRITES_PAIRS"])(x, *tables)
        return x.to(heads.dtype)

    def paged(self, sequences: Tensor) -> Tensor:
        """[sequences, heads, tokens, width] as blocks, last to first."""
        return torch.unflatten(sequences, 2, (-1, self._size)).transpose(1, 2).flatten(0, 1).flip(0)

    def launch(self, heads: int, first: Tensor, second: Tensor, *last: Tensor) -> None:
        tensors = (first, second, self.table.numbers.view(first.dtype), self._cos, self._sin, self._gain, *last)
        self._trial.launch((heads, 2, 2), tensors, (self.table.entry_of(0), self._cos.shape[1], self.tokens))


@register(append_kernel, lambda gpu: (pair[0] for pair in _examples(gpu)))
def _check_append(trial: Trial) -> None:
    c, sample = trial.constexprs, _Sample(trial, past=12)
    (k_memory, k), (v_memory, v) = (sample.heads(c[f"{x}_STRIDE"], c["KV_HEADS"], c[f"D{x}"]) for x in "KV")
    sample.launch(c["KV_HEADS"], k_memory, v_memory)
    news = (sample.prepared(k, c["NORM"]), sample.prepared(v, c["V_NORM"], rotates=False))
    for stored, whole, new in zip(sample.cache[:2], (sample.keys, sample.values), news):
        for sequence, (length, count) in enumerate(zip(sample.lengths, sample.counts)):
            whole[sequence, :, length : length + count] = new[sequence, :count].transpose(0, 1)
        trial.expect(stored, sample.paged(whole))


@register(prefill_kernel, lambda gpu: (pair[1] for pair in _examples(gpu)))
def _check_prefill(trial: Trial) -> None:
    """A program takes one head, so only a few are launched."""
    c = trial.constexprs
    sample, heads = _Sample(trial, past=3 * c["BLOCK_T"]), c["KV_HEADS"] * c["GROUP"]
    (memory, q), sinks = sample.heads(c["Q_STRIDE"], heads, c["DK"]), trial.normal(heads, dtype=trial.dtypes[6])
    out, launched = trial.output(2, sample.tokens, heads, c["DV"], dtype=q.dtype), min(c["GROUP"] + 1, heads)
    sample.launch(launched, memory, out, sinks)
    queries = sample.prepared(q[:, :, :launched], c["NORM"])
    for sequence, (length, count) in enumerate(zip(sample.lengths, sample.counts)):
        age = length + torch.arange(sample.tokens)[:, None] - sample.positions
        visible = (
            sample.mask[sequence] & (age >= 0) & (age < sample.window) & (torch.arange(sample.tokens) < count)[:, None]
        )
        keys, values = (each[sequence, torch.arange(launched) // c["GROUP"]] for each in (sample.keys, sample.values))
        exact = _attention(queries[sequence], keys, values, visible, sinks[:launched], c)
        trial.expect(out[sequence, :, :launched], exact, slack=4)


def _attention(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor, c: dict[str, Any]) -> Tensor:
    scores = q.double().transpose(0, 1) @ keys.double().mT * c["SCALE"]
    scores = (c["SOFTCAP"] * (scores / c["SOFTCAP"]).tanh() if c["SOFTCAP"] else scores).masked_fill(
        ~visible, -torch.inf
    )
    sink = sinks.double() if c["SINKS"] else torch.full(sinks.shape, -1e30)  # which takes all where nothing is visible
    weights = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:2], 1)], -1).softmax(-1)
    return (weights[..., :-1] @ values.double()).transpose(0, 1)
