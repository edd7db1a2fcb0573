"""How the kernels read each packed format. tiling.py says what a format's file holds.

A format puts its decoding together from three kinds of part, each written once in Triton and once in Gluon:

words/      where the codes lie in the words, and how they get into pairs
values.py   which number an integer code stands for, and minifloats.py the same for floats
scales.py   where the scales lie, and how they are decoded

A part that only one format has stays in that format's file.
"""

from __future__ import annotations

from .... import formats
from ....formats import Layout
from .awq import AwqTiling
from .bitsandbytes import BnbTiling
from .eight_bit import Fp8Tiling, Int8Tiling
from .float_zeros import FloatZerosTiling
from .fp4 import Mxfp4Tiling, Nvfp4Tiling
from .gptq import GptqTiling
from .hqq import HqqTiling
from .tiling import Tiling

TILINGS: dict[type[Layout], type[Tiling]] = {
    formats.AwqLayout: AwqTiling,
    formats.GptqLayout: GptqTiling,
    formats.FloatZerosLayout: FloatZerosTiling,
    formats.HqqLayout: HqqTiling,
    formats.Fp8Layout: Fp8Tiling,
    formats.Int8Layout: Int8Tiling,
    formats.Mxfp4Layout: Mxfp4Tiling,
    formats.Nvfp4Layout: Nvfp4Tiling,
    formats.BnbLayout: BnbTiling,
    formats.BnbInt8Layout: Int8Tiling,
}


def has_tiling(layout: Layout) -> bool:
    """A subclass of a format is another format."""
    return type(layout.original()) in TILINGS


def tiling_of(layout: Layout, act_order: bool = False) -> Tiling:
    return TILINGS[type(layout.original())](layout, act_order)
