"""Loads and tensor-core products for a loop that says itself what each thread holds.

Its tensors are [a, b, THREADS]: the last axis is the thread, and the other two are registers. Triton has no reason to
lay them out otherwise, since it sees no load and no product. The compiling test and the self-check hold it to that.

A warp's product is D[16, 8] += A[16, 16] @ B[16, 8]. Its lane 4 g + t holds these *fragments*:

    A  two pairs of row g (`top`), and two of row g + 8 (`bottom`)
    B  two pairs of column g, for the same four k
    D  the columns 2 t and 2 t + 1 of those two rows

Which four k a lane takes is free, as long as A and B agree.
"""

import triton
import triton.language as tl

from .half2 import widened
from .tile_ops import INTERPRETED


@triton.jit
def load_four_words(pointers: tl.tensor, STREAMED: tl.constexpr) -> "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]":
    """The 16 bytes at each pointer. What is STREAMED is read once, by no kernel written, and is kept out of L1."""
    if INTERPRETED:
        words = pointers.to(tl.pointer_type(tl.int32))
        a, b, c, d = tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    else:
        a, b, c, d = tl.inline_asm_elementwise(
            "ld.global.nc.L1::no_allocate.v4.b32 {$0, $1, $2, $3}, [$4];" if STREAMED
            else "ld.global.v4.b32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l", [pointers.to(tl.int64)], (tl.int32, tl.int32, tl.int32, tl.int32), False, 1,
        )
    return a, b, c, d


@triton.jit
def load_once(
    pointers: tl.tensor, live: tl.tensor, COUNT: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]":
    """One, two or four words at each pointer. Unlike `load_four_words`, ptxas keeps it ahead of a barrier.

    Where it is not `live`, one word reads as 0 and several as anything. Several that have a mask are taken for codes,
    which are read once: they pass L1 by, and are the first to leave L2.
    """
    IS_STREAMED: tl.constexpr = live is not None and COUNT > 1
    pointers, mask = tl.broadcast(pointers, tl.full((), 1, tl.int1) if live is None else live)
    if INTERPRETED:
        words = pointers.to(tl.pointer_type(tl.int32))
        two, four = mask & (COUNT > 1), mask & (COUNT > 2)
        a, b = tl.load(words, mask=mask, other=0), tl.load(words + 1, mask=two, other=0)
        c, d = tl.load(words + 2, mask=four, other=0), tl.load(words + 3, mask=four, other=0)
    else:
        TARGET: tl.constexpr = (
            ".v4.b32 {$0, $1, $2, $3}" if COUNT == 4 else ".v2.b32 {$0, $1}" if COUNT == 2 else ".b32 $0"
        )
        LOAD: tl.constexpr = (
            "createpolicy.fractional.L2::evict_first.b64 policy;"
            " @p ld.global.L1::no_allocate.L2::cache_hint" + TARGET + ", [$4], policy;" if IS_STREAMED
            else "mov.b32 $0, 0; @p ld.global" + TARGET + ", [$4];"
        )
        a, b, c, d = tl.inline_asm_elementwise(
            "{.reg .pred p; .reg .b64 policy; setp.ne.u32 p, $5, 0; " + LOAD + "}", "=&r,=r,=r,=r,l,r",
            [pointers.to(tl.int64), mask.to(tl.int32)], (tl.int32, tl.int32, tl.int32, tl.int32), False, 1,
        )
    return a, b, c, d


@triton.jit
def after_all_loads(value: tl.tensor) -> tl.tensor:
    """The same integer. What depends on it comes after the loads so far, which ptxas would put off until needed."""
    if not INTERPRETED:
        value = tl.inline_asm_elementwise(
            "{.reg .pred p; .reg .b32 n; setp.ne.u32 p, 0, 0; bar.red.popc.u32 n, 0, p; add.s32 $0, $1, n;}",
            "=r,r", [value], tl.int32, False, 1,
        )
    return value


@triton.jit
def from_lane(values: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """What that lane of the warp has. Both are [1, 1, THREADS]."""
    if INTERPRETED:
        values = tl.gather(values, tl.arange(0, lane.shape[2])[None, None, :] // 32 * 32 + lane, 2)
    else:
        values = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [values, lane], tl.int32, True, 1
        )
    return values


@triton.jit
def picked(registers: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """registers[INDEX][None], which takes no instruction."""
    return tl.sum(tl.where(tl.arange(0, registers.shape[0])[:, None, None] == INDEX, registers, 0), 0)[None]


@triton.jit
def load_bits(pointers: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """So many bits of a weight's tensor at each pointer, as an int32."""
    if INTERPRETED:
        KIND: tl.constexpr = tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.int32
        bits = tl.load(pointers.to(tl.pointer_type(KIND))).to(tl.int32)
    else:
        bits = tl.inline_asm_elementwise(
            "ld.global.nc.u8 $0, [$1];" if BITS == 8 else "ld.global.nc.u16 $0, [$1];" if BITS == 16
            else "ld.global.nc.b32 $0, [$1];",
            "=r,l", [pointers.to(tl.int64)], tl.int32, True, 1,
        )
    return bits


@triton.jit
def lane_products(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For the interpreter: one pair's share of eight rows of D, as [.., THREADS, 2]."""
    WARPS: tl.constexpr = a.shape[2] // 32
    a, b = tl.reshape(a, (1, a.shape[1], WARPS, 8, 1, 4)), tl.reshape(b, (b.shape[0], 1, WARPS, 1, 8, 4))
    even, odd = widened(a, DTYPE) * widened(b, DTYPE), widened(a >> 16, DTYPE) * widened(b >> 16, DTYPE)
    return tl.reshape(tl.sum(even + odd, 5), (b.shape[0], a.shape[1], WARPS * 32, 2))


@triton.jit
def mma(
    top0: tl.tensor, top1: tl.tensor, bottom0: tl.tensor, bottom1: tl.tensor, b0: tl.tensor, b1: tl.tensor,
    d0: tl.tensor, d1: tl.tensor, d2: tl.tensor, d3: tl.tensor, DTYPE: tl.constexpr, IS_TURING: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]":
    """A is [1, tiles of 16 rows, THREADS], B is [tiles of 8 columns, 1, THREADS], and D has both."""
    if INTERPRETED:
        e0, e1 = tl.split(lane_products(top0, b0, DTYPE) + lane_products(top1, b1, DTYPE))
        e2, e3 = tl.split(lane_products(bottom0, b0, DTYPE) + lane_products(bottom1, b1, DTYPE))
        d0, d1, d2, d3 = d0 + e0, d1 + e1, d2 + e2, d3 + e3
    else:
        d0, d1, d2, d3 = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {$0, $1, $2, $3}, {$4, $5}, {$8}, {$0, $1, $2, $3};"
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {$0, $1, $2, $3}, {$6, $7}, {$9}, {$0, $1, $2, $3};"
            if IS_TURING else
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
            " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};"
            if DTYPE == tl.float16 else
            "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
            " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};",
            "=&f,=&f,=&f,=&f,r,r,r,r,r,r,0,1,2,3", [top0, bottom0, top1, bottom1, b0, b1, d0, d1, d2, d3],
            (tl.float32, tl.float32, tl.float32, tl.float32), False, 1,
        )
    return d0, d1, d2, d3


@triton.jit
def sum_over_warps(d0: tl.tensor, d1: tl.tensor, d2: tl.tensor, d3: tl.tensor) -> tl.tensor:
    """D's fragments as a [rows, columns] tile, where each warp has taken its own share of k."""
    COLUMN_TILES: tl.constexpr = d0.shape[0]
    ROW_TILES: tl.constexpr = d0.shape[1]
    which = tl.arange(0, 4)[:, None, None, None]
    each = tl.where(which < 2, tl.where(which == 0, d0[None], d1[None]), tl.where(which == 2, d2[None], d3[None]))
    sums = tl.sum(tl.reshape(each, (4 * COLUMN_TILES * ROW_TILES, d0.shape[2] // 32, 32)), 1)
    sums = tl.permute(tl.reshape(sums, (2, 2, COLUMN_TILES, ROW_TILES, 8, 4)), (3, 0, 4, 2, 5, 1))
    return tl.reshape(sums, (16 * ROW_TILES, 8 * COLUMN_TILES))
