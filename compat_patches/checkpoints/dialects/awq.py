"""The settings of AutoAWQ, and of the tools that write as it does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...formats import AwqLayout
from ...formats.storage import SignedAwqStorage, Storage
from .qweight import QweightScheme
from .scheme import LayerTensors


class AwqScheme(QweightScheme):
    method, title, library = "awq", "AWQ", "awq"
    readable_packings = ("gemm", "exllama", "ipex")  # the last two repack as they load. On disk they are GEMM

    @staticmethod
    def recognises(values: Mapping[str, Any]) -> bool:
        return "zero_point" in values or values.get("version") in ("gemm", "gemv")

    @property
    def supported_bits(self) -> tuple[int, ...]:
        return AwqLayout.supported_bits

    @property
    def packing(self) -> str:
        if self.values.get("backend") == "llm-awq":
            return "llm-awq"
        return self._first_of("version", "format", "checkpoint_format")

    @property
    def writer(self) -> str:
        return "AMD Quark" if self._is_by_quark else super().writer or "AutoAWQ, or a tool that writes as it does"

    @property
    def preferred_files(self) -> list[str]:
        return ["pytorch_model.bin"]

    def storage(self, layer: str, in_features: int, out_features: int, tensors: LayerTensors) -> Storage:
        own = self._settings_of(layer, in_features)
        layout = AwqLayout(own["bits"], in_features, out_features, own["group_size"])
        return SignedAwqStorage(layout) if self._is_signed else Storage(layout)

    def peculiarity(self, layer: str, tensors: LayerTensors) -> str | None:
        return "Quark's symmetric codes are signed" if self._is_signed else None

    def says_dense(self, layer: str) -> bool:
        return any(part in layer for part in self.values.get("modules_to_not_convert") or ())

    @property
    def _is_by_quark(self) -> bool:
        return "pack_method" in self.values

    @property
    def _is_signed(self) -> bool:
        return self._is_by_quark and not self.values.get("zero_point", True)
