"""Puts the inputs in the order of a weight whose rows were sorted. A program takes BLOCK_K inputs of one row.

    out[row, k] = x[row, order[k]]

With WHOLE_ROW, it reads the row in order and shuffles it in shared memory. That spares the cache K scattered reads.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ...interface import CachedLaunch
from ..language.hopper import pdl_launch_dependents, pdl_wait
from ..runtime.compiled import CompiledKernel, Grid
from ..runtime.launcher import allocator, device_for
from ..runtime.memory import is_readable, readable
from ..runtime.options import half_dtypes, launch_options, power_of_two
from ..runtime.registry import register
from ..runtime.trial import Trial

_MOST_SCATTERED_ROWS = 32  # so few fill the card only if each is spread over many programs
_MOST_SHARED_BYTES = 64 << 10


@triton.jit
def _gather_in_row(row: tl.tensor, source: tl.tensor) -> tl.tensor:
    return tl.gather(row, source, 0)


@triton.jit
def _never_called(row: tl.tensor, source: tl.tensor) -> tl.tensor:
    return row


# Triton 3.1 has no `gather`, and looks each name up even in a branch that is not compiled.
gather_in_row = _gather_in_row if hasattr(tl, "gather") else _never_called


@triton.jit(do_not_specialize=["K"])
def gather_kernel(
    x: tl.tensor, out: tl.tensor, order: tl.tensor, K: tl.tensor, K_ALIGN: tl.constexpr, BLOCK_K: tl.constexpr,
    WHOLE_ROW: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    if USE_PDL:  # the matmul may fetch its weights as early as it would without this kernel in between
        pdl_launch_dependents(tl.full((), 0, tl.int32))
    K = K // K_ALIGN * K_ALIGN  # tells the compiler that wide loads are aligned
    start, k = tl.program_id(0).to(tl.int64) * K, tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    source = tl.minimum(tl.maximum(tl.load(order + k, mask=k < K, other=0), 0), K - 1)
    if USE_PDL:
        pdl_wait()
    if WHOLE_ROW:
        values = gather_in_row(tl.load(x + start + k, mask=k < K, other=0.0), source)
    else:
        values = tl.load(x + start + source)
    tl.store(out + start + k, values, mask=k < K)


class _Variants(NamedTuple):
    one_row: CompiledKernel
    before_plain_tile: CompiledKernel  # for a few rows, as is the next
    before_pipelined_tile: CompiledKernel
    many_rows: CompiledKernel


class Gather:
    """For inputs of one width and dtype. It holds no tensors. Beyond `most_plain_rows`, a pipelined kernel follows."""

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device, most_plain_rows: float = math.inf) -> None:
        self._width, self._device, self._most_plain_rows = width, device_for(device), most_plain_rows
        self._variants = _Variants(*map(self._device.shared, _variants(width, dtype, self._device.gpu)))
        self._device.try_load(self._variants)

    def __call__(self, x: Tensor, order: Tensor) -> Tensor:
        kernel, grid = self._launch_for(x)
        if not x.numel() or not self._device.can_launch(kernel):
            return x.detach().index_select(-1, order).contiguous()
        out = x.new_empty(x.shape)
        self._device.launch(kernel, grid, (readable(x), out, readable(order)), (self._width,))
        return out

    def cached_launch(self, like: Tensor, order: Tensor) -> "CachedLaunch | None":
        """As that of `TritonKernel`."""
        (kernel, grid), device = self._launch_for(like), self._device
        index, stream_of, is_current = device.index, device.stream_of, device.is_current
        stream = stream_of(index)
        run = kernel.bound(grid, stream, (order,), (self._width,))
        if run is None or not is_readable(order):
            return None
        new_output = allocator(tuple(like.shape), like.dtype)

        def gather(x: Tensor) -> "Tensor | None":
            address = x.data_ptr()
            if address % 16 or not x.is_contiguous() or not is_current() or stream_of(index) != stream:
                return None
            if stream and torch.cuda.is_current_stream_capturing():  # the matmul would refuse, after a wasted launch
                return None
            out = new_output()
            run(address, out.data_ptr())
            return out

        return gather

    def _launch_for(self, x: Tensor) -> tuple[CompiledKernel, Grid]:
        rows, variants = x.numel() // self._width, self._variants
        if rows == 1:
            kernel = variants.one_row
        elif rows > _MOST_SCATTERED_ROWS:
            kernel = variants.many_rows
        else:
            kernel = variants.before_plain_tile if rows <= self._most_plain_rows else variants.before_pipelined_tile
        return kernel, (rows, ceil_div(self._width, kernel.constexprs["BLOCK_K"]), 1)


gather_for = functools.cache(Gather)


def _variants(width: int, dtype: torch.dtype, gpu: GpuInfo) -> _Variants:
    def variant(block_k: int, warps: int, whole_row: bool = False, use_pdl: bool = gpu.has_pdl) -> CompiledKernel:
        own = {"K_ALIGN": math.gcd(width, 8), "BLOCK_K": block_k, "WHOLE_ROW": whole_row}
        return CompiledKernel(gather_kernel, (dtype, dtype, torch.int32), {**own, **launch_options(warps, use_pdl)})

    block = max(power_of_two(width), 2048)  # within one warp, Triton would shuffle registers instead
    whole_row = gpu.triton >= (3, 5) and block * dtype.itemsize <= _MOST_SHARED_BYTES
    # Plain tiles that begin while the gather runs shun its multiprocessors. If the others must take three each instead
    # of two, the matmul takes half as long again. So one row has four programs at most, and several rows end first.
    quarter = max(power_of_two(ceil_div(width, 4)), 1024) if gpu.has_pdl else 1024
    return _Variants(
        one_row=variant(quarter, min(quarter // 128, 16)),
        before_plain_tile=variant(512, 8, use_pdl=False),
        before_pipelined_tile=variant(512, 8),
        many_rows=variant(block, min(block // 512, 16), whole_row=True) if whole_row else variant(4096, 8),
    )


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    yield from _variants(28672, half_dtypes(gpu)[-1], gpu)


@register(gather_kernel, _examples)
def _check(trial: Trial) -> None:
    blocks = 1 if trial.constexprs["WHOLE_ROW"] else 2
    width = blocks * trial.constexprs["BLOCK_K"] - 3 * trial.constexprs["K_ALIGN"]
    x, order = trial.normal(2, width, dtype=trial.dtypes[0]), trial.permutation(width)
    out = trial.output(2, width, dtype=x.dtype)
    trial.launch((2, blocks, 1), (x, out, order), (width,))
    trial.expect(out, x.index_select(1, order), slack=0)
