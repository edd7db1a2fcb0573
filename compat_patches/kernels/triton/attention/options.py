"""What the attention kernel can do besides softmax(q . k) @ v, and the same in plain torch."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.norm import RmsNorm


class Scores(NamedTuple):
    """How products become weights. `sinks` has one more score for each head, which takes weight and gives no value."""

    scale: float
    softcap: float = 0.0
    sinks: Tensor | None = None


class Rotation(NamedTuple):
    """How a rotary embedding lays out the n / 2 pairs that it turns, at the start of a head.

    Pair j is the elements j and j + n / 2, or, if interleaved, 2 j and 2 j + 1. The `tables` of cos and sin have

        "elements"   n columns, one for each element of the result
        "pairs"      n / 2 columns, one for each pair
        "twice"      n columns, of which the first half is like "pairs"
        "complex"    n columns in one tensor: each pair's cos, and then its sin
    """

    tables: str = "elements"
    reads_interleaved: bool = False
    writes_interleaved: bool = False

    def width(self, table: Tensor) -> int:
        return table.shape[-1] * (2 if self.tables == "pairs" else 1)

    def __call__(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        n = self.width(cos)
        first, second = _members(heads[..., :n], self.reads_interleaved)
        if self.tables == "elements":
            cosines, sines = _members(cos, self.writes_interleaved), _members(sin, self.writes_interleaved)
        elif self.tables == "complex":
            cosines, sines = [cos[..., ::2]] * 2, [sin[..., 1::2]] * 2
        else:
            cosines, sines = [cos[..., : n // 2]] * 2, [sin[..., : n // 2]] * 2
        turned = [first * cosines[0] - second * sines[0], second * cosines[1] + first * sines[1]]
        return torch.cat([torch.stack(turned, -1 if self.writes_interleaved else -2).flatten(-2), heads[..., n:]], -1)


class Temperature(NamedTuple):
    """Queries grow by 1 + beta * log(1 + position // period), which keeps attention sharp in a long context."""

    beta: float
    period: int
    positions: Tensor  # int64, one for each row

    def factors(self) -> Tensor:
        return 1 + self.beta * (self.positions // self.period).double().log1p()


class Prologue(NamedTuple):
    """What is done to q, k and v first, and to the result last. Tensors have a row for each of q's.

    With `rope_query` it is latent attention. k is then the latent vector, which serves as key and as value, and v is
    the rest of the key, which `rope_query` meets. Only those two are rotated.
    """

    norms: tuple[RmsNorm | None, RmsNorm] | None = None  # of q and k. They differ in their weights only
    rotary: tuple[Tensor, Tensor] | None = None  # cos and sin. One row may serve all
    rotation: Rotation = Rotation()
    norms_values: bool = False  # like the keys, but without a weight
    temperature: Temperature | None = None
    gate: Tensor | None = None  # shaped like the result, which its sigmoid multiplies
    rope_query: Tensor | None = None

    def constexprs(self) -> dict[str, Any]:
        """Those that `load_heads` takes."""
        (q_norm, norm), rotation = self.norms or (None, None), self.rotation
        return {
            "ROTARY": rotation.width(self.rotary[0]) if self.rotary else 0,
            "TABLES": rotation.tables,
            "READS_PAIRS": rotation.reads_interleaved,
            "WRITES_PAIRS": rotation.writes_interleaved,
            "Q_NORM": "weighted" if q_norm else "",
            "K_NORM": "weighted" if norm else "",
            "V_NORM": "unit" if self.norms_values else "",
            "NORM_EPS": norm.eps if norm else 0.0,
            "NORM_OFFSET": norm.offset if norm else 0.0,
        }


def _members(pairs: Tensor, is_interleaved: bool) -> list[Tensor]:
    return [pairs[..., ::2], pairs[..., 1::2]] if is_interleaved else list(pairs.chunk(2, -1))
