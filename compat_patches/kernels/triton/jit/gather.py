"""Puts the inputs in the order of a weight whose rows were sorted. A program takes BLOCK_K inputs of one row.

    out[row, k] = x[row, order[k]]

With WHOLE_ROW, it reads the row in order and shuffles it in shared memory. That spares the cache K scattered reads.
"""

import triton
import triton.language as tl

from .hopper import pdl_launch_dependents, pdl_wait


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
