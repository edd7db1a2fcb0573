"""The ways in which GPTQ files hold their zero points.

The first format stores `zero - 1` in each field. GPTQModel and auto-round instead subtract one constant from each whole
word. That gives the same bits, unless a zero point is 0 and borrows from the next field:

    zero points  5 0        field by field  4 F        word by word  3 F
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from ..bit_fields import ceil_div, pack_stream, unpack_stream
from ..form import Transform
from .base import Part, Storage

ONE_IN_EACH_FIELD = {2: (0x55555555,), 4: (0x11111111,), 8: (0x01010101,)}
# At 3 bits, three words make a run. Before 7.0, GPTQModel had the constants of the first and the last swapped.
SWAPPED_THREE_BITS = (0x24924924, 0x92492492 - 2**32, 0x49249249)

_shared: weakref.WeakValueDictionary[tuple[object, ...], Tensor] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class WordOffsets(Transform):
    offsets: tuple[int, ...]

    def apply(self, stored: Tensor) -> Tensor:
        return stored + _repeated(self.offsets, stored)

    def invert(self, tensor: Tensor) -> Tensor:
        return tensor - _repeated(self.offsets, tensor)


@dataclass(frozen=True)
class WordOffsetStorage(Storage):
    """`offsets` were subtracted from the words of each row of `qzeros`, in turn. The layout's own offset is 0."""

    offsets: tuple[int, ...]

    def parts(self) -> dict[str, Part]:
        return {**super().parts(), "qzeros": Part("zeros", WordOffsets(self.offsets))}


def symmetric_zeros(bits: int, groups: int, outputs: int, device: torch.device) -> Tensor:
    """`qzeros` in which every field is 2**(bits - 1). Layers of one size share it, so it is no layer's buffer."""
    key = (bits, groups, outputs, device)
    zeros = _shared.get(key)
    if zeros is None:
        with torch.inference_mode(False):
            zeros = _shared[key] = _row_of(2 ** (bits - 1), bits, outputs, ()).to(device).repeat(groups, 1)
    return zeros


def holds_only(qzeros: Tensor, field: int, bits: int, outputs: int, offsets: tuple[int, ...] = ()) -> bool:
    """Whether every field had this value, before `offsets` were subtracted from the words."""
    row = _row_of(field, bits, outputs, offsets)
    if qzeros.is_meta or qzeros.dtype != row.dtype or qzeros.shape[1:] != row.shape:
        return False
    return torch.equal(qzeros.cpu(), row.expand_as(qzeros))


def has_borrowed(qzeros: Tensor, bits: int) -> bool:
    """Whether subtracting word by word gave other bits than field by field would have."""
    return not qzeros.is_meta and bool((unpack_stream(qzeros, bits) == 2**bits - 1).any())


@functools.cache
def _row_of(field: int, bits: int, outputs: int, offsets: tuple[int, ...]) -> Tensor:
    row = pack_stream(torch.full((outputs, 1), field, device="cpu"), bits).flatten()
    return row - _repeated(offsets, row) if offsets else row


def _repeated(offsets: tuple[int, ...], words: Tensor) -> Tensor:
    length = words.shape[-1]
    return words.new_tensor(offsets).repeat(ceil_div(length, len(offsets)))[:length]
