"""Finds a checkpoint's quantization settings, wherever they are kept, and hands them to their dialect."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .dialects import DIALECTS, Scheme
from .files import Source

# auto-round writes the last as a copy of what config.json says, so it is not looked for where that says nothing.
SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
_OLD_SPELLINGS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "groupsize": "group_size"}
_WORDS = ("quant_method", "version", "format", "checkpoint_format", "backend", "packing_format")
_MUST_AGREE = (
    *(("quant_method",), ("bits",), ("group_size",), ("desc_act",), ("sym",)),
    *(("version",), ("checkpoint_format", "format"), ("packing_format",)),
)  # each under any of its names


def declared_in(config: Any) -> dict[str, Any]:
    """The settings that transformers finds in a model's config, or in the content of its config.json."""
    values = _values_of(config)
    declared: Any = values.get("quantization_config")
    if not declared and values.get("text_config"):
        return declared_in(values["text_config"])
    return _respelled(declared.to_dict() if hasattr(declared, "to_dict") else declared or {})


def nested_in(config: Any) -> dict[str, Any]:
    """The settings in the config of one of the model's parts, such as `llm_config`."""
    parts = [
        part for key, part in _values_of(config).items() if key.endswith("_config") and key != "quantization_config"
    ]
    parts = [part for part in parts if isinstance(part, Mapping) or hasattr(part, "to_dict")]
    return next(filter(None, (declared_in(part) or nested_in(part) for part in parts)), {})


def settings_beside(source: Source, files: tuple[str, ...] = SETTINGS_FILES[:2]) -> dict[str, dict[str, Any]]:
    """The settings that have a file of their own, by its name."""
    return {file: _respelled(values) for file in files if (values := source.read_json(file))}


def read_scheme(source: Source, declared: dict[str, Any]) -> tuple[Scheme, list[str]] | None:
    """The settings of all files together, and where the files contradict each other. None for a method not ours."""
    if declared and method_of(declared) not in DIALECTS:
        return None
    beside = settings_beside(source, SETTINGS_FILES) if declared else settings_beside(source)
    files = {**({"config.json": declared} if declared else {}), **beside}
    file_of = {key: file for file, values in reversed(files.items()) for key in values}
    merged = {key: files[file][key] for key, file in file_of.items()}
    dialect = DIALECTS.get(method_of(merged) or "")
    return (dialect(merged, file_of), list(_contradictions(files))) if dialect else None


def method_of(values: Mapping[str, Any]) -> str | None:
    if values.get("quant_method"):
        return str(values["quant_method"])
    return next((method for method, dialect in DIALECTS.items() if dialect.recognises(values)), None)


def _contradictions(files: dict[str, dict[str, Any]]) -> Iterator[str]:
    for names in _MUST_AGREE:
        said = [(name, values[name], file) for file, values in files.items() for name in names if name in values]
        said = [(name, value, file) for name, value, file in said if value is not None]
        if names == ("quant_method",):  # early releases of auto-round put their own name in the second file
            said = [(name, value, file) for name, value, file in said if str(value) in DIALECTS]
        if others := [claim for claim in said if claim[1] != said[0][1] and claim[2] != said[0][2]]:
            claims = (f"{name} is {value!r} in {file}" for name, value, file in (said[0], others[0]))
            yield "the settings contradict each other: " + ", but ".join(claims)


def _values_of(config: Any) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) else vars(config)


def _respelled(values: Mapping[str, Any]) -> dict[str, Any]:
    respelled = {_OLD_SPELLINGS.get(key.lower(), key.lower()): value for key, value in values.items()}
    words = {key: respelled[key].strip().lower() for key in _WORDS if isinstance(respelled.get(key), str)}
    return {**respelled, **words}
