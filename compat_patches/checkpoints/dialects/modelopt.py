"""The settings of NVIDIA's ModelOpt. hf_quant_config.json nests them under `quantization`, and config.json does not."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from .fp8 import KNOWN, RowScheme
from .scheme import Block, is_table

# Any other multiplies the input by a `pre_quant_scale`, adds a low-rank term, or has codes of another kind.
_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "W8A16", "W8A8_SQ_PER_CHANNEL", "MIXED_PRECISION"),
    *("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
)


class ModelOptScheme(RowScheme):
    method, title, library = "modelopt", "ModelOpt", "modelopt"
    kept_files = ("hf_quant_config.json",)

    @staticmethod
    def recognises(values: Mapping[str, Any]) -> bool:
        nested = values.get("quantization")
        return "quant_algo" in (nested if isinstance(nested, Mapping) else values)

    def out_of_scope(self) -> str | None:
        has_algorithm = "quant_algo" not in self._own or self._own["quant_algo"]
        return None if has_algorithm else "its weights are not quantized"

    def faults(self) -> Iterator[str]:
        within = "" if self._own is self.values else "quantization."
        if (layers := self._own.get("quantized_layers")) and not is_table(layers):
            yield self._fault(f"{within}quantized_layers", layers, "but must give a set of settings for each layer")
            return
        by_layer = ((f"{within}quantized_layers.{layer}.", rule) for layer, rule in self._rules.items())
        for path, rule in ((within, self._own), *by_layer):
            if rule.get("pre_quant_scale"):
                yield self._fault(f"{path}pre_quant_scale", True, "and a scale on a layer's input is not supported")
            if _algorithm(rule) not in ("", *_ALGORITHMS):
                yield self._fault(f"{path}quant_algo", rule["quant_algo"], "which is not supported")
            if rule.get("group_size") is not None:
                yield from self._group_size_faults(f"{path}group_size", rule["group_size"])
            yield from self._unknown(rule, KNOWN, path) if path else ()
        yield from super().faults()

    @property
    def packing(self) -> str:
        return _algorithm(self._own) or self.method

    @property
    def writer(self) -> str:
        producer = self.values.get("producer")
        return f"ModelOpt {producer.get('version', '') if isinstance(producer, Mapping) else ''}".strip()

    @property
    def rounds_activations(self) -> bool:
        rules = self._rules.values() or [self._own]
        return not all("A16" in _algorithm(rule) or _algorithm(rule).endswith("_WO") for rule in rules)

    def blocks(self, layer: str) -> list[Block]:
        """A file may call a layer otherwise than the settings do. Then any of their blocks that fits is meant."""
        return _blocks_of(self._rules[layer]) if layer in self._rules else self._all_blocks

    @functools.cached_property
    def _all_blocks(self) -> list[Block]:
        found = (block for rule in (self._own, *self._rules.values()) for block in _blocks_of(rule))
        return list(dict.fromkeys([*found, *super().blocks("")]))

    @property
    def _own(self) -> Mapping[str, Any]:
        nested = self.values.get("quantization")
        return nested if isinstance(nested, Mapping) else self.values

    @property
    def _rules(self) -> Mapping[str, Mapping[str, Any]]:
        return self._own.get("quantized_layers") or {}


def _algorithm(rule: Mapping[str, Any]) -> str:
    return str(rule.get("quant_algo") or "").upper()


def _blocks_of(rule: Mapping[str, Any]) -> list[Block]:
    algorithm, size = _algorithm(rule), max(rule.get("group_size") or 0, 0)
    if algorithm == "FP8_PB_WO":
        return [(size or 128, size or 128)]
    return [(1, size or 32)] if algorithm == "MXFP8" or (size and "FP4" in algorithm) else []
