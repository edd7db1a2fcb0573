"""The packed weight formats, one class each. Only this package knows on the host how their bits are laid out.

A `Layout` is a format that the kernels read. `storage` has the ways in which files hold one.
"""

from .affine import AffineLayout
from .awq import AwqLayout
from .bitsandbytes import BnbInt8Layout, BnbLayout
from .cpu_layouts import CPU_LAYOUTS
from .eight_bit import Fp8Layout, Int8Layout
from .float_zeros import FloatZerosLayout
from .fp4 import Mxfp4Layout, Nvfp4Layout
from .gptq import GptqLayout
from .hqq import HqqLayout
from .layout import FORMATS, INPUTS, OUTPUTS, Cut, Layout, TensorSpec
from .rows import RowLayout
from .sorted_gptq import SortedGptqLayout
from .weight import PackedWeight

__all__ = [
    "CPU_LAYOUTS",
    "FORMATS",
    "INPUTS",
    "OUTPUTS",
    "AffineLayout",
    "AwqLayout",
    "BnbInt8Layout",
    "BnbLayout",
    "Cut",
    "FloatZerosLayout",
    "Fp8Layout",
    "GptqLayout",
    "HqqLayout",
    "Int8Layout",
    "Layout",
    "Mxfp4Layout",
    "Nvfp4Layout",
    "PackedWeight",
    "RowLayout",
    "SortedGptqLayout",
    "TensorSpec",
]
