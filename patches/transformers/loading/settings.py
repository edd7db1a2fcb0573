"""A checkpoint's quantization settings, wherever they are kept and however they are spelled."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from compat_patches.kernels.layouts import SUPPORTED_BITS, Layout

from .checkpoint import Source

METHODS = ("awq", "gptq")
_FILES = ("quantize_config.json", "quant_config.json")
_OLD_SPELLINGS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "groupsize": "group_size"}
_WORDS = ("quant_method", "version", "format", "checkpoint_format", "backend")
# AWQ's ExLlama and IPEX back ends repack as they load. On disk they are GEMM.
_READABLE = {"awq": ("gemm", "exllama", "ipex"), "gptq": ("gptq", "gptq_v2")}


class Settings:
    """`values` is what config.json should say."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values, self.method = values, values["quant_method"]

    @property
    def packing(self) -> str:
        values = self.values
        if values.get("is_marlin_format"):
            return "marlin"
        if values.get("backend") == "llm-awq":
            return "llm-awq"
        keys = ("version", "format") if self.method == "awq" else ("checkpoint_format", "format")
        return str(next(filter(None, map(values.get, keys)), _READABLE[self.method][0]))

    @property
    def base_names(self) -> list[str]:
        """What auto-gptq may have called the weights' file."""
        default = f"gptq_model-{self.values['bits']}bit-{self.values['group_size']}g"
        return list(filter(None, [self.values.get("model_file_base_name"), self.method == "gptq" and default]))

    def unsupported(self) -> str | None:
        if self.packing not in _READABLE[self.method]:
            return f"its {self.method.upper()} weights are packed for {self.packing.upper()}"
        if self.values["bits"] not in SUPPORTED_BITS[self.method]:
            return f"its {self.method.upper()} weights have {self.values['bits']!r} bits"
        return None

    def layout(self, layer: str, in_features: int, out_features: int) -> Layout:
        rules = (self.values.get("dynamic") or {}).items()  # gptqmodel's settings for single layers
        own: dict[str, Any] = next((rule for pattern, rule in rules if re.match(pattern.removeprefix("+:"), layer)), {})
        bits, group_size = (own.get(key, self.values[key]) for key in ("bits", "group_size"))
        if not isinstance(group_size, int) or (group_size < 1 and group_size != -1):
            raise ValueError(f"group_size is {group_size!r}, but must be a positive whole number or -1")
        group_size = in_features if group_size == -1 else min(group_size, in_features)
        return Layout(self.method, bits, in_features, out_features, group_size, int(self.packing == "gptq"))


def declared_in(config: Any) -> dict[str, Any]:
    """The settings in a model's config, or in the content of its config.json."""
    values = config if isinstance(config, Mapping) else vars(config)
    declared: Any = values.get("quantization_config")
    if not declared and values.get("text_config"):
        return declared_in(values["text_config"])
    return _respelled(declared.to_dict() if hasattr(declared, "to_dict") else declared or {})


def read_settings(source: Source, declared: dict[str, Any]) -> Settings | None:
    """None unless the checkpoint is AWQ or GPTQ. config.json has the last word, and the other files fill its gaps."""
    if declared and method_of(declared) not in METHODS:
        return None
    beside = next(filter(None, map(source.read_json, _FILES)), {})
    values = {**_respelled(beside), **declared}
    method = method_of(values)
    if method not in METHODS:
        return None
    return Settings({"bits": 4, "group_size": 128, **values, "quant_method": method})


def method_of(values: dict[str, Any]) -> str | None:
    """The oldest files do not name their method."""
    if values.get("quant_method"):
        return str(values["quant_method"])
    if "zero_point" in values or values.get("version") in ("gemm", "gemv"):
        return "awq"
    return "gptq" if {"bits", "group_size"} <= values.keys() or {"bits", "desc_act"} <= values.keys() else None


def _respelled(values: Mapping[str, Any]) -> dict[str, Any]:
    respelled = {_OLD_SPELLINGS.get(key.lower(), key.lower()): value for key, value in values.items()}
    words = {key: respelled[key].strip().lower() for key in _WORDS if isinstance(respelled.get(key), str)}
    return {**respelled, **words}
