"""The settings of auto-gptq, optimum and GPTQModel."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ...formats import GptqLayout, Layout
from .scheme import Scheme


class GptqScheme(Scheme):
    method = "gptq"
    format = GptqLayout
    readable_packings = ("gptq", "gptq_v2")

    @staticmethod
    def recognises(values: Mapping[str, Any]) -> bool:
        return "bits" in values and ("group_size" in values or "desc_act" in values)

    @property
    def packing(self) -> str:
        return "marlin" if self.values.get("is_marlin_format") else self._first_of("checkpoint_format", "format")

    @property
    def base_names(self) -> list[str]:
        return [*super().base_names, f"gptq_model-{self.values['bits']}bit-{self.values['group_size']}g"]

    def layout(self, layer: str, in_features: int, out_features: int) -> Layout:
        bits, group_size = self._bits_and_group_size(layer, in_features)
        return GptqLayout(
            bits, in_features, out_features, group_size, zero_offset=0 if self.packing == "gptq_v2" else 1
        )

    def says_dense(self, layer: str) -> bool:
        if listed := self.values.get("modules_in_block_to_quantize"):
            return not any(layer.endswith(name) for group in listed for name in group)
        return any(rule.startswith("-:") and re.match(rule[2:], layer) for rule in self.values.get("dynamic") or ())

    def requires(self, field: str) -> bool:
        """The oldest checkpoints have no g_idx, and no act-order either."""
        return bool(self.values.get("desc_act"))
