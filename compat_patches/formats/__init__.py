"""The packed weight formats, one class each. Only this package knows on the host how their bits are laid out."""

from .awq import AwqLayout
from .gptq import GptqLayout
from .hqq import HqqLayout
from .layout import INPUTS, OUTPUTS, Layout, Unpacked
from .weight import PackedWeight

__all__ = ["FORMATS", "INPUTS", "OUTPUTS", "AwqLayout", "GptqLayout", "HqqLayout", "Layout", "PackedWeight", "Unpacked"]

FORMATS: dict[str, type[Layout]] = {format.name: format for format in (AwqLayout, GptqLayout, HqqLayout)}
