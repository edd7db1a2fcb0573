"""Packs small integers into 32-bit words, and reads them back."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def shifts(count: int, step: int, like: Tensor) -> Tensor:
    """0, step, 2 * step, ... on the device of `like`."""
    return torch.arange(count, dtype=torch.int32, device=like.device) * step


def extract(words: Tensor, lowest_bits: Tensor, bits: int) -> Tensor:
    """The fields that start at those bits."""
    fields: Tensor = (words >> lowest_bits).bitwise_and_(2**bits - 1)
    return fields


def unpack_stream(words: Tensor, bits: int) -> Tensor:
    """Reads each column of [words, n] as one stream of fields, lowest bit first. Returns [fields, n]."""
    if bits == 3:
        # Three words hold four runs of eight fields. A run is 24 bits, so each fits a word of its own.
        a, b, c = pad(words, (0, 0, 0, -len(words) % 3)).unflatten(0, (-1, 3)).unbind(1)
        words = torch.stack([a, (a >> 24 & 0xFF) | b << 8, (b >> 16 & 0xFFFF) | c << 16, c >> 8], 1).flatten(0, 1)
    positions = shifts(8 if bits == 3 else 32 // bits, bits, words)
    return extract(words[:, None], positions[:, None], bits).flatten(0, 1)


def pack_stream(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack_stream`. The last word is filled up with zeros."""
    run = 32 // math.gcd(32, bits)  # fields that fill a whole number of words
    runs = pad(fields.int(), (0, 0, 0, -len(fields) % run)).unflatten(0, (-1, run))
    words = runs.new_zeros(len(runs), run * bits // 32, fields.shape[1])
    for place in range(run):
        word, shift = divmod(place * bits, 32)
        words[:, word] |= runs[:, place] << shift
        if shift + bits > 32:
            words[:, word + 1] |= runs[:, place] >> 32 - shift
    return torch.flatten(words, 0, 1)[: ceil_div(len(fields) * bits, 32)]
