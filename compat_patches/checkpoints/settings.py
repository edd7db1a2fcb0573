"""Finds a checkpoint's quantization settings, wherever they are kept, and hands them to their dialect."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .dialects import DIALECTS, Scheme
from .files import Source

SETTINGS_FILES = ("quantize_config.json", "quant_config.json")
_OLD_SPELLINGS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "groupsize": "group_size"}
_WORDS = ("quant_method", "version", "format", "checkpoint_format", "backend")


def declared_in(config: Any) -> dict[str, Any]:
    """The settings in a model's config, or in the content of its config.json."""
    values = config if isinstance(config, Mapping) else vars(config)
    declared: Any = values.get("quantization_config")
    if not declared and values.get("text_config"):
        return declared_in(values["text_config"])
    return _respelled(declared.to_dict() if hasattr(declared, "to_dict") else declared or {})


def settings_beside(source: Source) -> dict[str, Any]:
    """The settings in a file of their own."""
    return _respelled(next(filter(None, map(source.read_json, SETTINGS_FILES)), {}))


def read_scheme(source: Source, declared: dict[str, Any]) -> Scheme | None:
    """None unless a dialect of ours knows the settings. config.json has the last word; other files fill its gaps."""
    if declared and method_of(declared) not in DIALECTS:
        return None
    values = {**settings_beside(source), **declared}
    dialect = DIALECTS.get(method_of(values) or "")
    return dialect(values) if dialect else None


def method_of(values: Mapping[str, Any]) -> str | None:
    if values.get("quant_method"):
        return str(values["quant_method"])
    return next((method for method, dialect in DIALECTS.items() if dialect.recognises(values)), None)


def _respelled(values: Mapping[str, Any]) -> dict[str, Any]:
    respelled = {_OLD_SPELLINGS.get(key.lower(), key.lower()): value for key, value in values.items()}
    words = {key: respelled[key].strip().lower() for key in _WORDS if isinstance(respelled.get(key), str)}
    return {**respelled, **words}
