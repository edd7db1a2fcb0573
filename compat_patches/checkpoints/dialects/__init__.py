"""How each family of tools spells its settings. A dialect says how a layer is stored, and nothing about bits."""

from .auto_round import AutoRoundScheme
from .awq import AwqScheme
from .compressed_tensors import CompressedTensorsScheme
from .fp8 import FbgemmScheme, Fp8Scheme, Mxfp4Scheme, Mxfp8Scheme
from .gptq import GptqScheme
from .hqq import HqqScheme
from .modelopt import ModelOptScheme
from .scheme import NoPlace, Scheme

__all__ = ["DIALECTS", "NoPlace", "Scheme"]

_OF_INTEGERS = (AwqScheme, GptqScheme, CompressedTensorsScheme, AutoRoundScheme, HqqScheme)
_OF_FLOATS = (Fp8Scheme, Mxfp8Scheme, FbgemmScheme, Mxfp4Scheme, ModelOptScheme)

DIALECTS: dict[str, type[Scheme]] = {dialect.method: dialect for dialect in (*_OF_INTEGERS, *_OF_FLOATS)}
