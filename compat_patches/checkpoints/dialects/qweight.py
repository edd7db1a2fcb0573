"""What the dialects share whose layers have a `qweight`: one `bits` and `group_size`, and rules for single layers."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from ...formats import GptqLayout
from .known_settings import CHANGE_THE_ARITHMETIC, KNOWN
from .scheme import LayerTensors, Scheme, is_table

_UNQUANTIZED = (16, 32)  # as a layer's `bits`


class QweightScheme(Scheme):
    tensor_names = GptqLayout.tensor_names
    codes_name = "qweight"
    rules_key: ClassVar[str] = "dynamic"  # the setting that holds the rules
    readable_packings: ClassVar[tuple[str, ...]]

    def __init__(self, values: Mapping[str, Any], file_of: Mapping[str, str] | None = None) -> None:
        super().__init__({"bits": 4, "group_size": 128, **values}, file_of)

    @classmethod
    def is_packed_layer(cls, tensors: LayerTensors) -> bool:
        """auto-gptq's Marlin layers call their codes and scales B and s."""
        is_marlin = "B" in tensors and "s" in tensors and not tensors["B"].is_floating_point()
        return is_marlin or super().is_packed_layer(tensors)

    @property
    def supported_bits(self) -> tuple[int, ...]:
        return GptqLayout.supported_bits

    def faults(self) -> Iterator[str]:
        yield from self._malformed()
        yield from self._changes_of_arithmetic()

    def unsupported(self) -> str | None:
        if self.packing not in self.readable_packings:
            return f"its {self.title} weights are packed for {self.packing.upper()}"
        for within, values in self._sets_of_values():
            if (bits := values.get("bits")) not in (None, *self.supported_bits, *(_UNQUANTIZED if within else ())):
                return f"its {self.title} weights have {bits} bits"
            if str(words := values.get("pack_dtype") or "int32").removeprefix("torch.") != "int32":
                return self._fault(f"{within}pack_dtype", words, "and so its words are not int32")
        return None

    @property
    def writer(self) -> str:
        if self._is_by_auto_round:
            return f"auto-round {self.values.get('autoround_version', '')}".strip()
        return " and ".join(f"{tool} {release}".strip() for tool, release in self._tools.items())

    @property
    def cuts_gate_up_in_halves(self) -> bool:
        meta = self.values.get("meta")  # where our own solver says so
        return "gptqmodel" in self._tools or (isinstance(meta, dict) and meta.get("gate_up") == "halves")

    @property
    def base_names(self) -> list[str]:
        return [str(name)] if (name := self.values.get("model_file_base_name")) else []

    def _rule_for(self, layer: str) -> Mapping[str, Any]:
        """GPTQModel takes the first pattern that matches."""
        return next((rule for pattern, rule in self._patterns if pattern.match(layer)), {})

    def _settings_of(self, layer: str, in_features: int = 0) -> dict[str, Any]:
        own = {key: value for key, value in self._rule_for(layer).items() if value is not None}
        settings = {"sym": True, **self.values, **own}
        if settings["group_size"] == -1 or settings["group_size"] > in_features:
            settings["group_size"] = in_features
        return settings

    @property
    def _rules(self) -> Mapping[str, Mapping[str, Any]]:
        rules = self.values.get(self.rules_key)
        return rules if rules and is_table(rules) else {}

    @functools.cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], Mapping[str, Any]]]:
        rules = self._rules.items()
        return [(re.compile(text.removeprefix("+:")), rule) for text, rule in rules if not text.startswith("-:")]

    @functools.cached_property
    def _tools(self) -> dict[str, str]:
        """The releases that GPTQModel and optimum note as `meta.quantizer`, by name."""
        meta = self.values.get("meta")
        noted = (meta.get("quantizer") if isinstance(meta, Mapping) else None) or []
        parts = (str(entry).lower().partition(":") for entry in (noted if isinstance(noted, list) else [noted]))
        return {tool: release for tool, _, release in parts}

    @property
    def _is_by_auto_round(self) -> bool:
        return "autoround_version" in self.values or self.values.get("provider") == "auto-round"

    def _first_of(self, *keys: str) -> str:
        return str(next(filter(None, map(self.values.get, keys)), self.readable_packings[0]))

    def _sets_of_values(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """The model's settings, then each rule's, with the path that leads to them."""
        yield "", self.values
        yield from ((f"{self.rules_key}.{text}.", rule) for text, rule in self._rules.items())

    def _malformed(self) -> Iterator[str]:
        if (rules := self.values.get(self.rules_key)) and not is_table(rules):
            yield self._fault(self.rules_key, rules, "but must give a set of settings for each pattern")
        try:
            self._patterns  # noqa: B018
        except re.error as error:
            yield self._fault(self.rules_key, error.pattern, f"which is no regular expression: {error}")
        for within, values in self._sets_of_values():
            given = {key: value for key, value in values.items() if value is not None or not within}
            yield from self._unknown(values, KNOWN, within)
            yield from self._group_size_faults(f"{within}group_size", given.get("group_size", -1))
            if type(given.get("bits", 4)) is not int:
                yield self._fault(f"{within}bits", given["bits"], "but must be a whole number")
            for key in ("sym", "desc_act"):
                if given.get(key) not in (None, True, False):
                    yield self._fault(within + key, given[key], "but must be true or false")

    def _changes_of_arithmetic(self, keys: tuple[str, ...] = tuple(CHANGE_THE_ARITHMETIC)) -> Iterator[str]:
        for within, values in self._sets_of_values():
            is_dense = within and values.get("bits") in _UNQUANTIZED
            for key in filter(values.get, keys):
                neutral, meaning = CHANGE_THE_ARITHMETIC[key]
                if values[key] not in neutral and not (is_dense and key == "data_type"):
                    yield self._fault(within + key, values[key], f"which needs {meaning}, and that is not supported")
