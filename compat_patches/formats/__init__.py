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

FORMATS: dict[str, type[Layout]] = {
    each.name: each
    for each in (AwqLayout, GptqLayout, FloatZerosLayout, HqqLayout, SortedGptqLayout, *CPU_LAYOUTS.values())
}
