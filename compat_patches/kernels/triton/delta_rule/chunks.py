"""The delta rule for a prompt, a CHUNK of tokens at a time, as products of matrices.

Within a chunk let G be the running sum of g, D[i, j] = exp(G[i] - G[j]), q and k have unit length, and S be the state
before it. What its tokens write, U, depends on what the earlier ones wrote, which is a triangular system:

    T   = inverse(I + strictly_lower(beta * D * (k @ k.T))) * beta
    P   = lower(D * (q @ k.T))

    U   = T @ (v - exp(G) * k @ S)
    out = exp(G) * q @ S + P @ U
    S   = exp(G[-1]) * S + k.T @ (D[-1] * U)

One launch SOLVES for the T and P of all chunks at once. A second goes through them in order, and each of its programs
keeps BLOCK_V columns of one head's S. A chunk's record holds T, P and four rows of factors.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..language.hopper import pdl_hand_over
from ..runtime.compiled import CompiledKernel
from ..runtime.launcher import device_for, kernel_variant
from ..runtime.memory import readable
from ..runtime.options import half_dtypes, launch_options, power_of_two
from ..runtime.registry import register
from ..runtime.trial import Trial
from . import reference

WIDEST_KEY = 128
_L2_EPS = tl.constexpr(reference.L2_EPS)


@triton.jit
def rounded(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """For a product in TF32, which has float16's digits and would cut the others off."""
    if PRECISION == "tf32":
        x = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return x


@triton.jit
def solve_chunk(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, beta: tl.tensor, record: tl.tensor, DK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = q.shape[0]
    token = tl.arange(0, CHUNK)
    i, j = token[:, None], token[None, :]
    q_scale, k_scale = tl.rsqrt((tl.sum(q * q, 1) + _L2_EPS) * DK), tl.rsqrt(tl.sum(k * k, 1) + _L2_EPS)
    so_far, whole = tl.cumsum(g, 0), tl.sum(g)
    decay = tl.where(i >= j, tl.exp(tl.minimum(so_far[:, None] - so_far[None, :], 0.0)), 0.0) * k_scale[None, :]
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * decay * q_scale[:, None]
    tl.store(record + (CHUNK + i) * CHUNK + j, rounded(scores, PRECISION))
    factors = record + 2 * CHUNK * CHUNK + token
    tl.store(factors, tl.exp(so_far) * k_scale)
    tl.store(factors + CHUNK, tl.exp(so_far) * q_scale)
    tl.store(factors + 2 * CHUNK, tl.exp(tl.minimum(whole - so_far, 0.0)) * k_scale)
    tl.store(factors + 3 * CHUNK, tl.exp(whole) + so_far * 0)

    # The inverse of each diagonal block is known, at first for blocks of 1. Two products double their size.
    system = tl.dot(k, tl.trans(k), input_precision=PRECISION) * decay * (beta * k_scale)[:, None]
    inverse = tl.where(i == j, 1.0, tl.where((i == j + 1) & (i % 2 == 1), -system, 0.0))
    for level in tl.static_range(1, 6):
        if CHUNK > (1 << level):
            corner = tl.where(((i >> level) == (j >> level) + 1) & ((i >> level) % 2 == 1), system, 0.0)
            inverse = rounded(inverse, PRECISION)
            half = tl.dot(inverse, rounded(corner, PRECISION), input_precision=PRECISION)
            inverse -= tl.dot(rounded(half, PRECISION), inverse, input_precision=PRECISION)
    tl.store(record + i * CHUNK + j, rounded(inverse * beta[None, :], PRECISION))


@triton.jit(do_not_specialize=["tokens"])
def delta_chunks_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor, records: tl.tensor, state: tl.tensor,
    out: tl.tensor, tokens: tl.tensor, SOLVES: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    """The grid is (chunks or blocks of V, heads, sequences). `state` changes in place."""
    pdl_hand_over(USE_PDL, early=0)
    RECORD: tl.constexpr = (2 * CHUNK + 4) * CHUNK
    head, sequence, chunks = tl.program_id(1), tl.program_id(2).to(tl.int64), tl.cdiv(tokens, CHUNK)
    token, dk = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    records += (sequence * HEADS + head) * chunks * RECORD
    q, k = q + head // GROUP * DK + dk[None, :], k + head // GROUP * DK + dk[None, :]
    if SOLVES:
        t = tl.program_id(0) * CHUNK + token
        row, live = sequence * tokens + t, (t < tokens)[:, None] & (dk < DK)[None, :]
        solve_chunk(
            tl.load(q + row[:, None] * Q_STRIDE, mask=live, other=0.0).to(tl.float32),
            tl.load(k + row[:, None] * K_STRIDE, mask=live, other=0.0).to(tl.float32),
            tl.load(g + row * HEADS + head, mask=t < tokens, other=0.0).to(tl.float32),
            tl.load(beta + row * HEADS + head, mask=t < tokens, other=0.0).to(tl.float32),
            records + tl.program_id(0) * RECORD, DK, PRECISION,
        )
    else:
        dv = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
        state += ((sequence * HEADS + head) * DK + dk[:, None]) * DV + dv
        memory = tl.load(state, mask=(dk[:, None] < DK) & (dv < DV), other=0.0)
        square = token[:, None] * CHUNK + token[None, :]
        for chunk in range(chunks):
            t, record = chunk * CHUNK + token[:, None], records + chunk * RECORD
            row, factors = sequence * tokens + t, record + 2 * CHUNK * CHUNK
            queries = tl.load(q + row * Q_STRIDE, mask=(t < tokens) & (dk[None, :] < DK), other=0.0).to(tl.float32)
            keys = tl.load(k + row * K_STRIDE, mask=(t < tokens) & (dk[None, :] < DK), other=0.0).to(tl.float32)
            values = tl.load(v + row * V_STRIDE + head * DV + dv, mask=(t < tokens) & (dv < DV), other=0.0)
            before = rounded(memory, PRECISION)
            known = tl.dot(keys, before, input_precision=PRECISION) * tl.load(factors + token)[:, None]
            news = rounded(values.to(tl.float32) - known, PRECISION)
            written = tl.dot(tl.load(record + square), news, input_precision=PRECISION)
            result = tl.dot(queries, before, input_precision=PRECISION) * tl.load(factors + CHUNK + token)[:, None]
            scores = tl.load(record + CHUNK * CHUNK + square)
            result += tl.dot(scores, rounded(written, PRECISION), input_precision=PRECISION)
            tl.store(out + (row * HEADS + head) * DV + dv, result, mask=(t < tokens) & (dv < DV))
            written = rounded(written * tl.load(factors + 2 * CHUNK + token)[:, None], PRECISION)
            memory = memory * tl.load(factors + 3 * CHUNK) + tl.dot(tl.trans(keys), written, input_precision=PRECISION)
        tl.store(state, memory, mask=(dk[:, None] < DK) & (dv < DV))


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: "Tensor | None"
) -> tuple[Tensor, Tensor]:
    """As `reference.delta_rule`. The new state is float32, and no state stands for zeros."""
    q, k, v = map(_readable_by_token, (q, k, v))
    (sequences, tokens, heads, dv), device, out = v.shape, device_for(v.device), v.new_empty(v.shape)
    memory = v.new_empty(sequences, heads, k.shape[3], dv, dtype=torch.float32)
    memory = memory.zero_() if state is None else memory.copy_(state)
    launches = _constexprs(q, k, v, device.gpu)
    records = memory.new_empty(sequences * heads * _record_floats(tokens, launches[0]))
    tensors = (q, k, v, readable(g), readable(beta), records, memory, out)
    for constants in launches:
        kernel = kernel_variant(delta_chunks_kernel, tensors, constants)
        device.launch(kernel, _grid(sequences, tokens, constants), tensors, (tokens,))
    return out, memory


def _readable_by_token(x: Tensor) -> Tensor:
    """q, k and v may be slices of the convolution's output."""
    (sequences, tokens, heads, width), strides = x.shape, x.stride()
    is_in_rows = strides[2:] == (width, 1) and strides[1] >= heads * width
    is_readable = is_in_rows and (sequences == 1 or strides[0] == tokens * strides[1]) and x.data_ptr() % 16 == 0
    return x if is_readable else x.clone(memory_format=torch.contiguous_format)


def _grid(sequences: int, tokens: int, c: dict[str, Any]) -> tuple[int, int, int]:
    return ceil_div(tokens, c["CHUNK"]) if c["SOLVES"] else ceil_div(c["DV"], c["BLOCK_V"]), c["HEADS"], sequences


def _record_floats(tokens: int, c: dict[str, Any]) -> int:
    chunk: int = c["CHUNK"]
    return ceil_div(tokens, chunk) * (2 * chunk + 4) * chunk


def _constexprs(q: Tensor, k: Tensor, v: Tensor, gpu: GpuInfo) -> list[dict[str, Any]]:
    """Of the two launches. The products keep at least the digits that the inputs have, and the state keeps all."""
    is_plain = gpu.capability < (8, 0) or v.dtype is torch.float32
    shared = {
        "Q_STRIDE": q.stride(1), "K_STRIDE": k.stride(1), "V_STRIDE": v.stride(1), "HEADS": v.shape[2],
        "GROUP": v.shape[2] // k.shape[2], "DK": k.shape[3], "DV": v.shape[3], "CHUNK": 16 if is_plain else 32,
        "BLOCK_K": max(power_of_two(k.shape[3]), 16), "BLOCK_V": 16 if is_plain else 32,
        "PRECISION": "ieee" if is_plain else "tf32",
    }
    return [
        {**shared, "SOLVES": True, **launch_options(4, gpu.has_pdl)},
        {**shared, "SOLVES": False, **launch_options(4, gpu.has_pdl, stages=1 if is_plain else 2)},
    ]


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    for dtype in half_dtypes(gpu)[-1:]:
        k, v = (torch.empty(1, 2, heads, 128, dtype=dtype, device="meta") for heads in (2, 4))
        dtypes = [dtype] * 3 + [torch.float32, dtype, torch.float32, torch.float32, dtype]
        yield from (CompiledKernel(delta_chunks_kernel, dtypes, constants) for constants in _constexprs(k, k, v, gpu))


@register(delta_chunks_kernel, _examples)
def _check(trial: Trial) -> None:
    """Each launch by itself. The keys are alike, so that the system is far from diagonal."""
    c, dtypes = trial.constexprs, trial.dtypes
    chunk, heads, dk, dv, tokens = c["CHUNK"], c["HEADS"], c["DK"], c["DV"], 3 * c["CHUNK"] - 5
    memories = [trial.normal(2, tokens, c[f"{name}_STRIDE"], dtype=own) + 1 for name, own in zip("QKV", dtypes)]
    shapes = [(heads // c["GROUP"], dk)] * 2 + [(heads, dv)]
    q, k, v = (each[..., : n * d].double().reshape(2, tokens, n, d) for each, (n, d) in zip(memories, shapes))
    g, beta = (-trial.uniform(2, tokens, heads) / 8).to(dtypes[3]), trial.uniform(2, tokens, heads).to(dtypes[4])
    state, exact = trial.normal(2, heads, dk, dv, dtype=torch.float32), _records(q, k, g.double(), beta.double(), chunk)
    records = trial.output(*exact.shape, dtype=torch.float32) if c["SOLVES"] else exact.float()
    memory, out = trial.put(state.clone()), trial.output(*v.shape, dtype=dtypes[7])
    trial.launch(_grid(2, tokens, c), (*memories, g, beta, records, memory, out), (tokens,))
    if c["SOLVES"]:
        trial.expect(records.cpu().flatten(-2).to(dtypes[7]), exact.flatten(-2), slack=4)
    else:
        wanted = reference.delta_rule(q, k, v, g.double(), beta.double(), state.double())
        for got, want in zip((out, memory.cpu().to(dtypes[7])), wanted):
            trial.expect(got.cpu().flatten(-2), want.flatten(-2), slack=4)


def _records(q: Tensor, k: Tensor, g: Tensor, beta: Tensor, chunk: int) -> Tensor:
    """[sequences, heads, chunks, 2 * chunk + 4, chunk]"""

    def by_chunk(x: Tensor) -> Tensor:
        x = x.repeat_interleave(g.shape[2] // x.shape[2], 2)
        x = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -g.shape[1] % chunk))
        return x.transpose(1, 2).reshape(len(x), g.shape[2], -1, chunk, x.shape[3])

    q, k, total, beta = by_chunk(q), by_chunk(k), by_chunk(g[..., None]).cumsum(-2), by_chunk(beta[..., None])
    q_scale, k_scale = ((x.square().sum(-1, keepdim=True) + reference.L2_EPS).rsqrt() for x in (q, k))
    q_scale, decay, last = q_scale * q.shape[-1] ** -0.5, (total - total.mT).exp().tril(), total[..., -1:, :]
    system = (beta * decay * ((k * k_scale) @ (k * k_scale).mT)).tril(-1) + torch.eye(chunk)
    solved = torch.linalg.solve_triangular(system, torch.eye(chunk, dtype=system.dtype) * beta, upper=False)
    kept = total.exp()
    factors = (kept * k_scale, kept * q_scale, (last - total).exp() * k_scale, last.exp().expand_as(total))
    return torch.cat([solved, decay * ((q * q_scale) @ (k * k_scale).mT), *(each.mT for each in factors)], -2)
