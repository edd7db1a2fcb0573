"""The settings of transformers' `HqqConfig`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ...formats import FloatZerosLayout, HqqLayout
from ...formats.storage import HqqStorage, Storage
from .scheme import LayerTensors, Scheme, is_table

_WEIGHTS = "weight_quant_params"
# hqq ignores the settings for quantizing scales and zeros. Each layer's tensors say whether they are.
_KNOWN_IN_RULE = (_WEIGHTS, "scale_quant_params", "zero_quant_params", "offload_meta")
_KNOWN_OF_WEIGHTS = ("nbits", "group_size", "axis", "channel_wise", "view_as_float", "optimize", "round_zero")


class HqqScheme(Scheme):
    method, title, library = "hqq", "HQQ", "hqq"
    codes_name = "W_q"
    tensor_names = HqqStorage.tensor_names

    def faults(self) -> Iterator[str]:
        yield from self._unknown(self.values, ("quant_method", "quant_config", "skip_modules"))
        rules = self._rules
        if not rules or not is_table(rules) or not is_table({tag: rule.get(_WEIGHTS) for tag, rule in rules.items()}):
            yield self._fault("quant_config", self.values.get("quant_config"), f"but must hold {_WEIGHTS}")
            return
        for tag, rule in rules.items():
            within, weights = ".".join(filter(None, ["quant_config", tag])), rule[_WEIGHTS]
            yield from self._unknown(rule, _KNOWN_IN_RULE, f"{within}.")
            within = f"{within}.{_WEIGHTS}."
            yield from self._unknown(weights, _KNOWN_OF_WEIGHTS, within)
            if weights.get("group_size") is not None:
                yield from self._group_size_faults(f"{within}group_size", weights["group_size"])
            if type(bits := weights.get("nbits")) is not int and bits != 1.58:
                yield self._fault(f"{within}nbits", bits, "but must be a whole number or 1.58")
            if weights.get("axis") not in (0, 1):
                yield self._fault(f"{within}axis", weights.get("axis"), "but must be 0 or 1")

    def unsupported(self) -> str | None:
        for weights in (rule[_WEIGHTS] for rule in self._rules.values()):
            layout = FloatZerosLayout if weights["axis"] else HqqLayout
            if HqqStorage.bits_in_memory(weights["nbits"]) not in layout.supported_bits:
                return f"its HQQ weights have {weights['nbits']} bits on axis {weights['axis']}"
            if weights.get("view_as_float"):
                return "its HQQ weights are saved with view_as_float"
            if not weights.get("channel_wise", True):
                return "its HQQ weights are not channel_wise"
        return None

    @property
    def packing(self) -> str:
        return "W_q"

    @property
    def writer(self) -> str:
        return "hqq, through transformers' HqqConfig"

    def storage(self, layer: str, in_features: int, out_features: int, tensors: LayerTensors) -> Storage:
        weights = self._weights_of(layer)
        layout, length = (FloatZerosLayout, in_features) if weights["axis"] else (HqqLayout, out_features)
        bits, size = HqqStorage.bits_in_memory(weights["nbits"]) or 0, weights.get("group_size") or -1
        return HqqStorage(layout(bits, in_features, out_features, length if size == -1 else size), weights["nbits"])

    @property
    def _rules(self) -> Any:
        """By tag, which is a layer's name without its numbers. The empty tag is for all layers."""
        given = self.values.get("quant_config")
        if not isinstance(given, Mapping):
            return None
        return {"": given} if _WEIGHTS in given else {tag: rule for tag, rule in given.items() if rule is not None}

    def _weights_of(self, layer: str) -> Any:
        own = ".".join(part for part in layer.split(".") if part not in ("model", "layers") and not part.isdigit())
        tags = [tag for tag in self._rules if not tag or f".{own}".endswith(f".{tag}")]
        if not tags:
            raise ValueError(f"quant_config has no settings for {own}")
        return self._rules[max(tags, key=len)][_WEIGHTS]
