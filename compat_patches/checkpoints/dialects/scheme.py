"""What every dialect answers."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from ...formats import Layout


class Scheme(ABC):
    """One checkpoint's quantization settings. `values` is what its config.json should say."""

    method: ClassVar[str]  # the `quant_method`
    format: ClassVar[type[Layout]]
    readable_packings: ClassVar[tuple[str, ...]]

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {"bits": 4, "group_size": 128, **values, "quant_method": self.method}

    @staticmethod
    @abstractmethod
    def recognises(values: Mapping[str, Any]) -> bool:
        """For the oldest files, which do not name their method."""

    @property
    @abstractmethod
    def packing(self) -> str:
        """The settings' own word for how the weights are stored."""

    @abstractmethod
    def layout(self, layer: str, in_features: int, out_features: int) -> Layout: ...

    @abstractmethod
    def says_dense(self, layer: str) -> bool:
        """Whether the settings exempt this layer from quantization."""

    def requires(self, field: str) -> bool:
        """Whether a tensor that the format calls optional must be there all the same."""
        return False

    @property
    def base_names(self) -> list[str]:
        """What the tool may have called the weights' file, if not by transformers' names."""
        return list(filter(None, [self.values.get("model_file_base_name")]))

    def unsupported(self) -> str | None:
        if self.packing not in self.readable_packings:
            return f"its {self.method.upper()} weights are packed for {self.packing.upper()}"
        if self.values["bits"] not in self.format.supported_bits:
            return f"its {self.method.upper()} weights have {self.values['bits']!r} bits"
        return None

    def _first_of(self, *keys: str) -> str:
        return str(next(filter(None, map(self.values.get, keys)), self.readable_packings[0]))

    def _bits_and_group_size(self, layer: str, in_features: int) -> tuple[int, int]:
        rules = (self.values.get("dynamic") or {}).items()  # GPTQModel's settings for single layers
        own: dict[str, Any] = next((rule for pattern, rule in rules if re.match(pattern.removeprefix("+:"), layer)), {})
        bits, group_size = (own.get(key, self.values[key]) for key in ("bits", "group_size"))
        if not isinstance(group_size, int) or (group_size < 1 and group_size != -1):
            raise ValueError(f"group_size is {group_size!r}, but must be a positive whole number or -1")
        return bits, in_features if group_size == -1 else min(group_size, in_features)
