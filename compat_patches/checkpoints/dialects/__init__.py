"""How each family of tools spells its settings. A dialect says which format a layer has, and nothing about bits."""

from .awq import AwqScheme
from .gptq import GptqScheme
from .scheme import Scheme

__all__ = ["DIALECTS", "Scheme"]

DIALECTS: dict[str, type[Scheme]] = {dialect.method: dialect for dialect in (AwqScheme, GptqScheme)}
