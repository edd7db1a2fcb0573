"""The packed weight formats, one class each. Only this package knows on the host how their bits are laid out.

A `Layout` is a format that the kernels read. `storage` has the ways in which files hold one.
"""

from .awq import AwqLayout
from .cpu_blocks import CPU_LAYOUTS
from .float_zeros import FloatZerosLayout
from .gptq import GptqLayout
from .hqq import HqqLayout
from .layout import INPUTS, OUTPUTS, Layout, Unpacked
from .sorted_gptq import SortedGptqLayout
from .weight import PackedWeight

__all__ = [
    "FORMATS",
    "INPUTS",
    "OUTPUTS",
    "AwqLayout",
    "FloatZerosLayout",
    "GptqLayout",
    "HqqLayout",
    "Layout",
    "PackedWeight",
    "SortedGptqLayout",
    "Unpacked",
]

_AS_LOADED: tuple[type[Layout], ...] = (AwqLayout, GptqLayout, FloatZerosLayout, HqqLayout)
_REORDERED: tuple[type[Layout], ...] = (SortedGptqLayout, *CPU_LAYOUTS.values())
FORMATS = {each.name: each for each in _AS_LOADED + _REORDERED}
