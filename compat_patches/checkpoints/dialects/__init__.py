"""How each family of tools spells its settings. A dialect says how a layer is stored, and nothing about bits."""

from .auto_round import AutoRoundScheme
from .awq import AwqScheme
from .compressed_tensors import CompressedTensorsScheme
from .gptq import GptqScheme
from .hqq import HqqScheme
from .scheme import Scheme

__all__ = ["DIALECTS", "Scheme"]

DIALECTS: dict[str, type[Scheme]] = {
    dialect.method: dialect for dialect in (AwqScheme, GptqScheme, CompressedTensorsScheme, AutoRoundScheme, HqqScheme)
}
