"""The settings of AutoAWQ, and of the tools that write as it does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...formats import AwqLayout, Layout
from .scheme import Scheme


class AwqScheme(Scheme):
    method = "awq"
    format = AwqLayout
    readable_packings = ("gemm", "exllama", "ipex")  # the last two repack as they load. On disk they are GEMM

    @staticmethod
    def recognises(values: Mapping[str, Any]) -> bool:
        return "zero_point" in values or values.get("version") in ("gemm", "gemv")

    @property
    def packing(self) -> str:
        return "llm-awq" if self.values.get("backend") == "llm-awq" else self._first_of("version", "format")

    def layout(self, layer: str, in_features: int, out_features: int) -> Layout:
        bits, group_size = self._bits_and_group_size(layer, in_features)
        return AwqLayout(bits, in_features, out_features, group_size)

    def says_dense(self, layer: str) -> bool:
        return any(part in layer for part in self.values.get("modules_to_not_convert") or ())
