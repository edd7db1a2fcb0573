"""How the kernels read each packed format. tiling.py says what a format's file holds.

A format puts its decoding together from three kinds of part, each written once in Triton and once in Gluon:

words/      where the codes lie in the words, and how they get into pairs
values.py   which number a code stands for
scales.py   where the scales lie, and how they are decoded

A part that only one format has stays in that format's file.
"""

from __future__ import annotations

from ....formats import AwqLayout, FloatZerosLayout, GptqLayout, HqqLayout, Layout
from .awq import AwqTiling
from .float_zeros import FloatZerosTiling
from .gptq import GptqTiling
from .hqq import HqqTiling
from .tiling import Tiling

TILINGS: dict[type[Layout], type[Tiling]] = {
    AwqLayout: AwqTiling,
    GptqLayout: GptqTiling,
    FloatZerosLayout: FloatZerosTiling,
    HqqLayout: HqqTiling,
}


def has_tiling(layout: Layout) -> bool:
    """A subclass of a format is another format."""
    return type(layout.original()) in TILINGS


def tiling_of(layout: Layout, act_order: bool = False) -> Tiling:
    return TILINGS[type(layout.original())](layout, act_order)
