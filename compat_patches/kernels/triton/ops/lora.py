"""LoRA's update of up to three layers that take the same input, in two launches.

shrink  h[row, part, :RANK]                 = x[row, :K] @ A[part][:RANK, :K].T             in float32
expand  out[row, first[part] + :N[part]]   += scale[part] * h[row, part] @ B[part][:N[part], :RANK].T
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..language.hopper import pdl_hand_over, prefetch
from ..runtime.compiled import CompiledKernel
from ..runtime.launcher import device_for, kernel_variant
from ..runtime.memory import is_readable, readable
from ..runtime.options import half_dtypes, launch_options, power_of_two
from ..runtime.registry import register
from ..runtime.trial import Trial

_T = TypeVar("_T")
_MOST_ROWS_TIMES_RANK = 1024  # each row reads the adapters again, so beyond this cuBLAS is faster


@triton.jit
def of_part(part: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    chosen = first
    if part == 1:
        chosen = second
    if part == 2:
        chosen = third
    return chosen


@triton.jit(do_not_specialize=["early"])
def shrink_kernel(
    x: tl.tensor,
    h: tl.tensor,
    a0: tl.tensor,
    a1: tl.tensor,
    a2: tl.tensor,
    early: tl.tensor,
    K: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (RANK, parts, rows). A program gives one number."""
    rank, part, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    a = of_part(part, a0, a1, a2) + rank * K
    if USE_PDL:
        prefetch(a.to(tl.int64), K * (a0.dtype.element_ty.primitive_bitwidth // 8))
    pdl_hand_over(USE_PDL, early)
    sums = tl.zeros((BLOCK_K,), tl.float32)
    for first in tl.static_range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + row * K + k, mask=k < K, other=0.0).to(tl.float32)
        sums += inputs * tl.load(a + k, mask=k < K, other=0.0).to(tl.float32)
    tl.store(h + (row * tl.num_programs(1) + part) * RANK + rank, tl.sum(sums))


@triton.jit(do_not_specialize=["first0", "first1", "first2", "n0", "n1", "n2", "width", "early"])
def expand_kernel(
    h: tl.tensor,
    out: tl.tensor,
    b0: tl.tensor,
    b1: tl.tensor,
    b2: tl.tensor,
    scale0: tl.tensor,
    scale1: tl.tensor,
    scale2: tl.tensor,
    first0: tl.tensor,
    first1: tl.tensor,
    first2: tl.tensor,
    n0: tl.tensor,
    n1: tl.tensor,
    n2: tl.tensor,
    width: tl.tensor,
    early: tl.tensor,
    RANK: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (blocks of the widest part's columns, parts, rows)."""
    start, part, row = tl.program_id(0) * BLOCK_N, tl.program_id(1), tl.program_id(2)
    b, columns = of_part(part, b0, b1, b2) + start * RANK, of_part(part, n0, n1, n2) - start
    scale = tl.load(of_part(part, scale0, scale1, scale2))
    if USE_PDL:
        if columns > 0:
            BYTES: tl.constexpr = RANK * (b0.dtype.element_ty.primitive_bitwidth // 8)
            prefetch(b.to(tl.int64), tl.minimum(columns, BLOCK_N) * BYTES)
    pdl_hand_over(USE_PDL, early)
    n, r = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_R)[None, :]
    out += row * width + of_part(part, first0, first1, first2) + start + n
    base = tl.load(out, mask=n < columns, other=0.0).to(tl.float32)
    low = tl.load(h + (row * tl.num_programs(1) + part) * RANK + r, mask=r < RANK, other=0.0)
    up = tl.load(b + n[:, None] * RANK + r, mask=(n < columns)[:, None] & (r < RANK), other=0.0).to(tl.float32)
    tl.store(out, base + scale * tl.sum(up * low, 1), mask=n < columns)


class Adapter(NamedTuple):
    """Adds scale * x @ a.T @ b.T to the columns of an output from `first_column` on."""

    a: Tensor
    b: Tensor
    scale: Tensor  # one float32, which may change between replays
    first_column: int = 0


def can_add(adapters: Sequence[Adapter], rows: int) -> bool:
    """Whether one call of `add_adapters` takes them all."""
    kinds = {(each.a.shape, each.a.dtype, each.b.dtype) for each in adapters}
    rank, k = adapters[0].a.shape
    are_aligned = k % 8 == 0 and all(len(b) % 8 == 0 and is_readable(a) and is_readable(b) for a, b, *_ in adapters)
    return len(kinds) == 1 and len(adapters) <= 3 and are_aligned and rows * rank <= _MOST_ROWS_TIMES_RANK


def add_adapters(x: Tensor, out: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    """`out` is the layers' outputs for x, side by side. It is changed in place and returned."""
    a, b, scales, first_columns = zip(*adapters)
    (rank, k), widths, device = a[0].shape, list(map(len, b)), device_for(x.device)
    x, out, rows = readable(x), readable(out), x.numel() // k
    h = x.new_empty(rows, len(adapters), rank, dtype=torch.float32)

    tensors = (x, h, *_three(a))
    shrink = kernel_variant(shrink_kernel, tensors, shrink_constexprs(k, rank, device.gpu))
    device.launch(shrink, (rank, len(adapters), rows), tensors, (device.hands_over_early,))

    tensors, constants = (h, out, *_three(b), *_three(scales)), expand_constexprs(rank, device.gpu)
    grid = (ceil_div(max(widths), constants["BLOCK_N"]), len(adapters), rows)
    numbers = (*_three(first_columns), *_three(widths), out.shape[-1])
    device.launch(kernel_variant(expand_kernel, tensors, constants), grid, tensors, (*numbers, device.hands_over_early))
    return out


def shrink_constexprs(k: int, rank: int, gpu: GpuInfo) -> dict[str, Any]:
    return {"K": k, "RANK": rank, "BLOCK_K": min(power_of_two(k), 4096), **launch_options(16, gpu.has_pdl)}


def expand_constexprs(rank: int, gpu: GpuInfo) -> dict[str, Any]:
    block_r = power_of_two(rank)
    blocks = {"BLOCK_N": max(2048 // block_r, 8), "BLOCK_R": block_r}
    return {"RANK": rank, **blocks, **launch_options(4, gpu.has_pdl)}


def _three(parts: Sequence[_T]) -> list[_T]:
    """The kernels always take three. Those beyond the grid are not read."""
    return [*parts, parts[0], parts[0]][:3]


def _shrink_examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    for dtype in half_dtypes(gpu):
        yield CompiledKernel(shrink_kernel, [dtype, *[torch.float32] * 4], shrink_constexprs(14336, 16, gpu))


@register(shrink_kernel, _shrink_examples)
def _check_shrink(trial: Trial) -> None:
    k, rank = trial.constexprs["K"], trial.constexprs["RANK"]
    x, h = trial.normal(2, k, dtype=trial.dtypes[0]), trial.output(2, 3, rank, dtype=torch.float32)
    a = [trial.normal(rank, k, dtype=dtype) for dtype in trial.dtypes[2:]]
    trial.launch((rank, 3, 2), (x, h, *a), (1,))
    trial.expect(h.flatten(), (x.double() @ torch.cat(a).double().T).flatten())


def _expand_examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    for dtype in half_dtypes(gpu):
        yield CompiledKernel(expand_kernel, [torch.float32, dtype, *[torch.float32] * 6], expand_constexprs(16, gpu))


@register(expand_kernel, _expand_examples)
def _check_expand(trial: Trial) -> None:
    rank, block_n = trial.constexprs["RANK"], trial.constexprs["BLOCK_N"]
    widths = (block_n + 8, 8, 16)
    h, base = trial.normal(2, 3, rank, dtype=torch.float32), trial.normal(2, sum(widths), dtype=trial.dtypes[1])
    b = [trial.normal(width, rank, dtype=dtype) for width, dtype in zip(widths, trial.dtypes[2:])]
    out, scales = trial.put(base.clone()), [trial.normal(1, dtype=torch.float32) for _ in widths]
    trial.launch((2, 3, 2), (h, out, *b, *scales), (0, widths[0], sum(widths[:2]), *widths, sum(widths), 1))
    trial.expect(out, base + torch.cat([scales[n] * h[:, n].double() @ b[n].double().T for n in range(3)], 1))
