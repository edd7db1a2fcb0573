"""Finds a checkpoint's quantization settings, wherever they are kept, and hands them to their dialect."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from .dialects import DIALECTS, Scheme
from .source import CONFIG, SETTINGS_FILES, Source, Unreachable

_OLD_SPELLINGS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "groupsize": "group_size"}
_WORDS = ("quant_method", "version", "format", "checkpoint_format", "backend", "packing_format")
_MUST_AGREE = (
    *(("quant_method",), ("bits",), ("group_size",), ("desc_act",), ("sym",)),
    *(("version",), ("checkpoint_format", "format"), ("packing_format",)),
)  # each under any of its names


def declared_in(config: Any) -> dict[str, Any]:
    """The settings that transformers finds in a model's config, or in the content of its config.json."""
    values = values_of(config)
    declared: Any = values.get("quantization_config")
    if not declared and values.get("text_config"):
        return declared_in(values["text_config"])
    return _respelled(declared.to_dict() if hasattr(declared, "to_dict") else declared or {})


def nested_in(config: Any) -> dict[str, Any]:
    """The settings in the config of one of the model's parts, such as `llm_config`."""
    parts = [
        part for key, part in values_of(config).items() if key.endswith("_config") and key != "quantization_config"
    ]
    parts = [part for part in parts if isinstance(part, Mapping) or hasattr(part, "to_dict")]
    return next(filter(None, (declared_in(part) or nested_in(part) for part in parts)), {})


def settings_beside(source: Source, files: tuple[str, ...] = SETTINGS_FILES[:2]) -> dict[str, dict[str, Any]]:
    """The settings that have a file of their own, by its name. One that cannot be fetched leaves `source.failure`."""
    found = {}
    for file in files:
        with suppress(Unreachable):
            found[file] = _respelled(source.read_json(file))
    return {file: values for file, values in found.items() if values}


def read_scheme(source: Source, declared: dict[str, Any]) -> tuple[Scheme, list[str]] | None:
    """The settings of all files together, and where the files contradict each other. None for a method not ours."""
    if declared and method_of(declared) not in DIALECTS:
        return None
    beside = settings_beside(source, SETTINGS_FILES) if declared else settings_beside(source)
    if not declared and not beside:
        beside = settings_beside(source, DIALECTS["modelopt"].kept_files)
    beside = {file: values for file, values in beside.items() if not _is_of_another_method(values, declared)}
    files = {**({CONFIG: declared} if declared else {}), **beside}
    said = [(key, file, value) for file, values in reversed(files.items()) for key, value in values.items()]
    file_of = {key: file for key, file, _ in said} | {key: file for key, file, value in said if value is not None}
    merged = {key: files[file][key] for key, file in file_of.items()}
    dialect = DIALECTS.get(method_of(merged) or "")
    return (dialect(merged, file_of), list(contradictions(files))) if dialect else None


def method_of(values: Mapping[str, Any]) -> str | None:
    if values.get("quant_method"):
        method = str(values["quant_method"])
        return "modelopt" if method.startswith("modelopt_") else method  # vLLM's names for its kinds
    return next((method for method, dialect in DIALECTS.items() if dialect.recognises(values)), None)


def contradictions(files: dict[str, dict[str, Any]]) -> Iterator[str]:
    for names in _MUST_AGREE:
        said = [(name, values[name], file) for file, values in files.items() for name in names if name in values]
        said = [(name, value, file) for name, value, file in said if value is not None]
        if names == ("quant_method",):  # early releases of auto-round put their own name in the second file
            said = [(name, value, file) for name, value, file in said if str(value) in DIALECTS]
        if others := [claim for claim in said if claim[1] != said[0][1] and claim[2] != said[0][2]]:
            claims = (f"{name} is {value!r} in {file}" for name, value, file in (said[0], others[0]))
            yield "the settings contradict each other: " + ", but ".join(claims)


def _is_of_another_method(values: Mapping[str, Any], declared: Mapping[str, Any]) -> bool:
    """Such a file was left by the model that the folder held before. One that names no method is only guessed at."""
    own, other = (DIALECTS.get(method_of(each) or "") for each in (declared, values))
    if own is None or other is None:
        return False
    return other is not own if values.get("quant_method") else other.codes_name != own.codes_name


def values_of(config: Any) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) else vars(config)


def _respelled(values: Mapping[str, Any]) -> dict[str, Any]:
    respelled = {_OLD_SPELLINGS.get(key.lower(), key.lower()): value for key, value in values.items()}
    words = {key: respelled[key].strip().lower() for key in _WORDS if isinstance(respelled.get(key), str)}
    return {**respelled, **words}
