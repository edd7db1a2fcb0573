"""The settings of auto-gptq, optimum and GPTQModel."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from ...formats import GptqLayout
from ...formats.storage import Storage, WordOffsetStorage
from ...formats.storage.gptq_zeros import ONE_IN_EACH_FIELD, SWAPPED_THREE_BITS, has_borrowed, holds_only
from .qweight import QweightScheme
from .scheme import LayerTensors


class GptqScheme(QweightScheme):
    method, title, library = "gptq", "GPTQ", "auto_gptq"
    readable_packings: ClassVar[tuple[str, ...]] = ("gptq", "gptq_v2")

    @staticmethod
    def recognises(values: Mapping[str, Any]) -> bool:
        return "bits" in values and ("group_size" in values or "desc_act" in values)

    @property
    def packing(self) -> str:
        return "marlin" if self.values.get("is_marlin_format") else self._first_of("checkpoint_format", "format")

    @property
    def writer(self) -> str:
        return super().writer or "auto-gptq, or a tool that writes as it does"

    @property
    def base_names(self) -> list[str]:
        return [*super().base_names, f"gptq_model-{self.values['bits']}bit-{self.values['group_size']}g"]

    @property
    def preferred_files(self) -> list[str]:
        return [f"{base}.safetensors{index}" for base in self.base_names for index in ("", ".index.json")]

    @property
    def is_packing_certain(self) -> bool:
        """quantize_config.json may be alone in saying `gptq_v2`. Symmetric zero points show which is meant."""
        return bool(self.values.get("checkpoint_format") or self.values.get("format") or self.values.get("sym"))

    def is_borne_out_by(self, layer: str, tensors: LayerTensors) -> bool:
        """Weights are centred on zero, and a wrong reading of the zero points moves their mean by a whole step."""
        try:
            rows, outputs = tensors["qweight"].shape
            storage = self.storage(layer, rows * 32 // self._settings_of(layer)["bits"], outputs, tensors)
            storage.check(tensors)
            mean = storage.read(tensors).dequantize(torch.float32).mean()
        except (KeyError, ValueError):
            return False
        return not mean.is_meta and bool(mean.abs() < 0.25 * tensors["scales"].float().abs().mean())

    def storage(self, layer: str, in_features: int, out_features: int, tensors: LayerTensors) -> Storage:
        own = self._settings_of(layer, in_features)
        offset, sizes = self._zero_offset(own, tensors), (own["bits"], in_features, out_features, own["group_size"])
        if isinstance(offset, int):
            return Storage(GptqLayout(*sizes, offset))
        return WordOffsetStorage(GptqLayout(*sizes, 0), offset)

    def has_act_order(self, layer: str) -> bool:
        """The oldest checkpoints have no g_idx, and no act-order either."""
        return bool(self._settings_of(layer).get("desc_act"))

    def says_dense(self, layer: str) -> bool:
        if listed := self.values.get("modules_in_block_to_quantize"):
            return not any(layer.endswith(name) for group in listed for name in group)
        return any(rule.startswith("-:") and re.match(rule[2:], layer) for rule in self._rules)

    def peculiarity(self, layer: str, tensors: LayerTensors) -> str | None:
        own = self._settings_of(layer)
        offset, g_idx = self._zero_offset(own, tensors), tensors.get("g_idx")
        if offset == ONE_IN_EACH_FIELD.get(own["bits"]) and not has_borrowed(tensors["qzeros"], own["bits"]):
            offset = 1
        if offset != self._declared_offset:
            return f"the zero points of {layer} are not stored as {self.packing} stores them"
        is_readable = g_idx is not None and not g_idx.is_meta and g_idx.dim() == 1
        if g_idx is not None and is_readable and not own.get("desc_act") and torch.any(g_idx.diff() < 0):
            return f"{layer} is in act-order, and desc_act does not say so"
        return None

    def has_wrapped_zeros(self, layer: str, tensors: LayerTensors) -> bool:
        qzeros = tensors.get("qzeros")
        if not self._declared_offset or qzeros is None or qzeros.is_floating_point():
            return False
        return has_borrowed(qzeros, self._settings_of(layer)["bits"])

    @property
    def _declared_offset(self) -> int:
        return 0 if self.packing == "gptq_v2" else 1

    def _zero_offset(self, own: Mapping[str, Any], tensors: LayerTensors) -> int | tuple[int, ...]:
        """What the writer subtracted from each zero point, or else from each word of them."""
        bits, declared = own["bits"], self._declared_offset
        qzeros, scales = tensors.get("qzeros"), tensors.get("scales")
        if qzeros is None or scales is None or scales.dim() != 2 or bits not in self.supported_bits:
            return declared
        if own["sym"]:  # every zero point is then the middle code, so the stored ones show what was subtracted
            middle, outputs = 2 ** (bits - 1), scales.shape[1]
            for offset in (declared, 1 - declared):
                if holds_only(qzeros, middle - offset, bits, outputs):
                    return offset
            if bits == 3 and holds_only(qzeros, middle, bits, outputs, SWAPPED_THREE_BITS):
                return SWAPPED_THREE_BITS
        gptqmodel = self._tools.get("gptqmodel")
        if declared == 0 or (gptqmodel is None and not self._is_by_auto_round):
            return declared
        if bits == 3:
            return SWAPPED_THREE_BITS if re.match(r"[0-6]\.", gptqmodel or "") else declared
        return ONE_IN_EACH_FIELD[bits]
