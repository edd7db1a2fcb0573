"""The settings of auto-round's own format. Its tensors are GPTQ's or AWQ's, as `packing_format` says."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...formats import AwqLayout
from ...formats.storage import Storage
from .gptq import GptqScheme
from .scheme import LayerTensors

_WITH_OFFSET = ("auto_round:auto_gptq", "auto_round:gptq", "auto")
_WITHOUT_OFFSET = ("auto_round", "auto_round:gptqmodel")
_AS_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_NOT_WEIGHTS_ALONE = ("act_bits", "data_type", "static_kv_dtype", "static_attention_dtype")
_PATTERN_SIGN = re.compile(r"[*+?^$|\\(\[]")


class AutoRoundScheme(GptqScheme):
    method = title = "auto-round"
    library = "auto_round"
    rules_key = "extra_config"
    readable_packings = (*_WITH_OFFSET, *_WITHOUT_OFFSET, *_AS_AWQ)

    @staticmethod
    def recognises(values: Mapping[str, Any]) -> bool:
        return False

    def out_of_scope(self) -> str | None:
        return next(self._changes_of_arithmetic(_NOT_WEIGHTS_ALONE), None)

    def faults(self) -> Iterator[str]:
        return self._malformed()

    def unsupported(self) -> str | None:
        """auto-round's own loader does apply its rotations."""
        return super().unsupported() or next(self._changes_of_arithmetic(), None)

    @property
    def supported_bits(self) -> tuple[int, ...]:
        return AwqLayout.supported_bits if self.packing in _AS_AWQ else super().supported_bits

    @property
    def packing(self) -> str:
        """Early releases call it `backend`, which later ones use for the kernel."""
        backend = str(self.values.get("backend"))
        return self._first_of("packing_format", *["backend"] * backend.startswith("auto_round"))

    def storage(self, layer: str, in_features: int, out_features: int, tensors: LayerTensors) -> Storage:
        if self.packing not in _AS_AWQ:
            return super().storage(layer, in_features, out_features, tensors)
        own = self._settings_of(layer, in_features)
        return Storage(AwqLayout(own["bits"], in_features, out_features, own["group_size"]))

    @property
    def is_packing_certain(self) -> bool:
        return True

    @property
    def _declared_offset(self) -> int:
        return int(self.packing in _WITH_OFFSET)

    @property
    def _is_by_auto_round(self) -> bool:
        return True

    def _rule_for(self, layer: str) -> Mapping[str, Any]:
        """A rule is for a layer's exact name, or else for a pattern found anywhere in it."""
        if layer in self._rules:
            return self._rules[layer]
        return next((rule for pattern, rule in reversed(self._patterns) if pattern.search(layer)), {})

    @functools.cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], Mapping[str, Any]]]:
        return [(re.compile(text), rule) for text, rule in self._rules.items() if _PATTERN_SIGN.search(text)]
