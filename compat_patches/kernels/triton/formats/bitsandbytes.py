"""bitsandbytes' NF4 and FP4. The sixteen values are held in registers, and `prmt` looks up four codes at once."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats import BnbLayout, Layout
from ..language.fragments import load_bits
from ..language.half2 import pick_bytes, select_bits
from ..language.tile_ops import INTERPRETED, in_register, quotient
from ..runtime.trial import Trial
from .rows import RowTiling
from .tiles import Tile


@triton.jit
def look_up(places: tl.tensor, is_second: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """One byte of the values of four codes. PLANE is that byte of all sixteen values, as one number.

    A look-up reaches eight bytes. So the codes' low three bits choose in both halves, and their top bits among those.
    """
    first = pick_bytes(in_register(word_of(PLANE, 0, places)), word_of(PLANE, 1, places), places)
    second = pick_bytes(in_register(word_of(PLANE, 2, places)), word_of(PLANE, 3, places), places)
    return select_bits(is_second, second, first)


@triton.jit
def word_of(PLANE: tl.constexpr, INDEX: tl.constexpr, like: tl.tensor) -> tl.tensor:
    return like * 0 + ((PLANE // 2 ** (32 * INDEX) + 2**31) % 2**32 - 2**31)


@triton.jit
def two_pairs(places: tl.tensor, is_second: tl.tensor, DTYPE: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """For the four codes in the low half. The first of a pair is the higher nibble."""
    LOW: tl.constexpr = META.value.LOW_FP16 if DTYPE == tl.float16 else META.value.LOW_BF16
    HIGH: tl.constexpr = META.value.HIGH_FP16 if DTYPE == tl.float16 else META.value.HIGH_BF16
    low, high = look_up(places, is_second, LOW), look_up(places, is_second, HIGH)
    return pick_bytes(low, high, 0x4051), pick_bytes(low, high, 0x6273)


@triton.jit
def table_pairs(codes: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """Each code's top bit is spread over a byte, as the sign of a byte of `even` or of `codes`."""
    places, even = codes & 0x77777777, codes << 4
    p0, p1 = two_pairs(places, pick_bytes(even, codes, 0xD9C8), DTYPE, META)
    p2, p3 = two_pairs(upper_half(places), pick_bytes(even, codes, 0xFBEA), DTYPE, META)
    return p0, p1, p2, p3


@triton.jit
def upper_half(words: tl.tensor) -> tl.tensor:
    """By a product. The unit that shifts is the one that looks up, and it sets the pace."""
    if INTERPRETED:
        words >>= 16
    else:
        factor = in_register(word_of(2**16, 0, words))
        words = tl.inline_asm_elementwise("mul.hi.u32 $0, $1, $2;", "=r,r,r", [words, factor], tl.int32, True, 1)
    return words


@triton.jit
def scale_pointers(
    absmax: tl.tensor, nested_absmax: tl.tensor, column: tl.tensor, k: tl.tensor, K: tl.tensor, META: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Counted in runs, so that a large weight's places fit 32 bits."""
    RUN: tl.constexpr = META.value.SCALE_RUN
    block = quotient(column * (K // RUN) + quotient(k, RUN), META.value.GROUP_SIZE // RUN)
    return absmax + block, nested_absmax + quotient(block, META.value.NESTED_SIZE)


@triton.jit
def scale_of(
    bits: tl.tensor, second: tl.tensor, nested_table: tl.tensor, nested_offset: tl.tensor, DTYPE: tl.constexpr,
    META: tl.constexpr,
) -> tl.tensor:
    if META.value.SCALE_WORDS == 1:
        scale = bits.to(tl.float32, bitcast=True)
    else:
        scale = load_bits(nested_table + (bits & 255), 32).to(tl.float32, bitcast=True)
        scale = scale * second.to(tl.float32, bitcast=True) + load_bits(nested_offset, 32).to(tl.float32, bitcast=True)
    return scale


@functools.cache
def _planes(table: tuple[float, ...]) -> dict[str, int]:
    """The low and the high bytes of the values, in each 16-bit type."""
    planes = {}
    for name, dtype in (("FP16", torch.float16), ("BF16", torch.bfloat16)):
        data = torch.tensor(table, dtype=dtype, device="cpu").view(torch.uint8).tolist()
        planes[f"LOW_{name}"], planes[f"HIGH_{name}"] = (int.from_bytes(data[at::2], "little") for at in (0, 1))
    return planes


class BnbTiling(RowTiling):
    layout: BnbLayout
    functions: ClassVar = {"pairs_of": table_pairs, "scale_pointers": scale_pointers, "scale_of": scale_of}
    decoding_time = 0.45

    def __init__(self, layout: BnbLayout, act_order: bool) -> None:
        super().__init__(layout, act_order, scale_words=2 if layout.nested_size else 1)

    @classmethod
    def examples(cls) -> list[tuple[Layout, bool]]:
        return [(BnbLayout(4, 4096, 4096, 64, is_nf4=1, nested_size=256), False)]

    def obstacle(self) -> str | None:
        return "the Triton kernels read blocks of 32 weights or more" if self.longest_run() < 32 else None

    def diagonal_tile(self, is_wide: bool) -> Tile:
        """It waits for arithmetic and not for memory, and a dependent launch costs it a tenth."""
        return super().diagonal_tile(is_wide)._replace(allows_pdl=False)

    def constants(self) -> dict[str, Any]:
        own = {"GROUP_SIZE": self.layout.group_size, "NESTED_SIZE": self.layout.nested_size or 1}
        return {**super().constants(), **own, **_planes(self.layout.table)}

    def sample(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, trial: Trial) -> Tensor | None:
        if name == "codes":
            return trial.integers(shape[0], dtype.itemsize, below=256, dtype=torch.uint8).view(dtype)
        return trial.uniform(*shape) if name == "nested_table" else super().sample(name, shape, dtype, trial)
