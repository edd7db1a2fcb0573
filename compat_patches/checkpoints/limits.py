"""Limits on a checkpoint's JSON files and on the counts in its config, so that a damaged one is refused in seconds.

Each is several times what the largest published model needs. This file imports no torch.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

MAX_SETTINGS_BYTES = 64 << 20
MAX_INDEX_BYTES = 256 << 20
MAX_VALUES = 2_000_000  # in one JSON file. An index has one for each tensor
MAX_DEPTH = 32
MAX_TENSORS_IN_A_FILE = 500_000
MAX_NAME_LENGTH = 512
MAX_EXPERTS_IN_ALL_LAYERS = 500_000

# What is counted -> how families spell the setting, and its limit.
_COUNTS = {
    "layers": (re.compile(r"(\w+_)?(n|num)_(\w+_)?(layers?|blocks|modules)|(en|de)coder_layers|depths?"), 2_048),
    "experts": (re.compile(r"(\w+_)?(n|num)_(\w+_)?experts?"), 4_096),
    "labels": (re.compile("num_labels"), 1_000_000),
}


def read_json(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
    if (size := path.stat().st_size) > max_bytes:
        raise ValueError(f"{path} is too large: it has {size:,} bytes, and the limit is {max_bytes:,}")
    return parse_json(path.read_bytes(), path)


def parse_json(data: bytes, file: object, max_values: int = MAX_VALUES) -> dict[str, Any]:
    """Raises ValueError past a limit, and OSError if the file is damaged."""
    if (count := data.count(b",")) > max_values:
        raise ValueError(f"{file} is too large: it has about {count:,} values, and the limit is {max_values:,}")
    too_deep = ValueError(f"{file} is nested too deeply: the limit on its depth is {MAX_DEPTH}")
    try:
        content = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise OSError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise OSError(f"{file} does not hold a JSON object")
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in members for value in values if isinstance(value, (dict, list))]
    if level:
        raise too_deep
    return content


def faults_of_counts(config: Mapping[str, Any]) -> Iterator[str]:
    """Takes the content of config.json. A model is built from these numbers before any tensor is compared with it."""
    for within, part in _parts(config):
        largest: dict[str, tuple[float, str]] = {}
        for kind, key, count in _counts(part):
            largest[kind] = max(largest.get(kind, (0, "")), (count, within + key))
            if count > (limit := _COUNTS[kind][1]):
                yield f"{within}{key} is {count} in config.json, and the limit is {limit:,} {kind}"
                return
        (layers, of_layers), (experts, of_experts) = (largest.get(kind, (0, "")) for kind in ("layers", "experts"))
        if layers * experts > MAX_EXPERTS_IN_ALL_LAYERS:
            yield (
                f"{of_layers} is {layers} and {of_experts} is {experts} in config.json, "
                f"and the limit is {MAX_EXPERTS_IN_ALL_LAYERS:,} experts in all layers together"
            )


def layer_counts(config: Mapping[str, Any]) -> dict[str, set[float]]:
    """Each setting that counts layers, with the values that the model's parts give it."""
    found = defaultdict(set)
    for _, part in _parts(config):
        for key, count in ((key, count) for kind, key, count in _counts(part) if kind == "layers"):
            found[key].add(count)
    return dict(found)


def _parts(value: Any, within: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The config and each one that is nested in it, with the path that leads there."""
    if isinstance(value, Mapping):
        yield within, value
    for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
        if isinstance(member, (Mapping, list)) and key != "quantization_config":
            yield from _parts(member, f"{within}{key}.")


def _counts(part: Mapping[str, Any]) -> Iterator[tuple[str, str, float]]:
    for key, value in part.items():
        numbers = [each for each in (value if isinstance(value, list) else [value]) if type(each) in (int, float)]
        if numbers and len(str(key)) <= MAX_NAME_LENGTH:
            yield from ((kind, key, max(numbers)) for kind, (name, _) in _COUNTS.items() if name.fullmatch(str(key)))
