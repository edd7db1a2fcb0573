"""The packed weight formats, one class each. Only this package knows on the host how their bits are laid out.

A `Layout` is a format that the kernels read. `storage` has the ways in which files hold one.
"""

from .affine import AffineLayout
from .awq import AwqLayout
from .cpu_layouts import CPU_LAYOUTS
from .float_zeros import FloatZerosLayout
from .gptq import GptqLayout
from .hqq import HqqLayout
from .layout import FORMATS, INPUTS, OUTPUTS, Cut, Layout, TensorSpec
from .sorted_gptq import SortedGptqLayout
from .weight import PackedWeight

__all__ = [
    "CPU_LAYOUTS",
    "FORMATS",
    "INPUTS",
    "OUTPUTS",
    "AffineLayout",
    "AwqLayout",
    "Cut",
    "FloatZerosLayout",
    "GptqLayout",
    "HqqLayout",
    "Layout",
    "PackedWeight",
    "SortedGptqLayout",
    "TensorSpec",
]
