"""Finds a checkpoint's files, in a folder or on the Hub, and reads its tensors."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import modeling_utils
from transformers.utils.hub import cached_file

from ...scoped import Overlay, substituted
from .upstream import is_at_least

_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


class Source:
    """The place that one call of `from_pretrained` reads from."""

    def __init__(self, name: str | os.PathLike[str] | None, options: Mapping[str, Any]) -> None:
        self.name, self.options = str(name), options
        self._hub_options = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
        if options.get("use_auth_token"):
            self._hub_options.setdefault("token", options["use_auth_token"])
        self._has_files = name is not None

    def find(self, file: str) -> Path | None:
        if not self._has_files:
            return None
        path = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self._hub_options)
        return Path(path) if path else None

    def read_json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            path = self.find(file)
        except (OSError, ValueError):  # a name that leads nowhere is for transformers to report
            return {}
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise OSError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise OSError(f"{path} does not hold a JSON object")
        return content

    def followed(self) -> Source:
        """The base model's source, if this is an adapter's."""
        base = None if self.read_json("config.json") else self.read_json("adapter_config.json")
        return Source(base["base_model_name_or_path"], self.options) if base else self

    def weight_files(self, base_names: Iterable[str]) -> list[str]:
        """What the weights, or their index, may be called: first in transformers' order, then by `base_names`."""
        safe = self.options.get("use_safetensors")
        kinds = [kind for kind, refused in (("safetensors", safe is False), ("bin", safe)) if not refused]
        variant = f".{self.options['variant']}" if self.options.get("variant") else ""
        files = list(filter(None, [getattr(self.options.get("config"), "transformers_weights", None)]))
        for kind in kinds:
            base = "model" if kind == "safetensors" else "pytorch_model"
            files += [f"{base}{variant}.{kind}", f"{base}.{kind}.index{variant}.json"]
        if not variant:
            files += [f"{base}.{kind}{index}" for base in base_names for kind in kinds for index in ("", ".index.json")]
            local = [path.name for path in Path(self.name, self.options.get("subfolder") or "").glob("*.safetensors")]
            files += local if len(local) == 1 and "safetensors" in kinds else []
        return list(dict.fromkeys(files))


class Checkpoint(NamedTuple):
    """`entry` is the weights' file or their index. The tensors are memory maps, which cost nothing until read."""

    entry: str
    tensors: Mapping[str, Tensor]


def open_checkpoint(source: Source, base_names: Iterable[str]) -> Checkpoint:
    if source.options.get("state_dict") is not None:
        return Checkpoint("", source.options["state_dict"])
    candidates = source.weight_files(base_names)
    for entry in candidates:
        if path := source.find(entry):
            return Checkpoint(entry, _read_shards(source, entry) if entry.endswith(".json") else read_tensors(path))
    raise OSError(f"{source.name} has no weights. It has none of {', '.join(candidates)}.")


def _read_shards(source: Source, index: str) -> dict[str, Tensor]:
    shard_of = source.read_json(index).get("weight_map")
    if not shard_of:
        raise OSError(f"{index} of {source.name} has no weight_map.")
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(shard_of.values())):
        path = source.find(shard)
        if path is None:
            held = [key for key in shard_of if shard_of[key] == shard]
            raise OSError(f"The shard {shard} is missing from {source.name}. It should hold {first_of(held)}.")
        tensors.update(read_tensors(path))
    if absent := [key for key in shard_of if key not in tensors]:
        raise OSError(f"{index} of {source.name} lists tensors that its shards lack: {first_of(absent)}.")
    return tensors


def read_tensors(path: str | Path) -> dict[str, Tensor]:
    try:
        # Whether a pickle may be opened is for transformers to say.
        return load_file(path) if str(path).endswith(".safetensors") else modeling_utils.load_state_dict(str(path))
    except Exception as error:
        raise OSError(f"Cannot read {path}, which may be truncated or damaged: {error}") from error


def read_keys(path: str) -> Collection[str]:
    if not path.endswith(".safetensors"):
        return read_tensors(path).keys()
    with safe_open(path, "pt") as file:
        return set(file.keys())


def tolerating_missing_metadata() -> AbstractContextManager[None]:
    """Until 4.47, transformers fails on a file that does not say which framework wrote it."""

    @contextmanager
    def open_as_torch(*args: Any, **kwargs: Any) -> Iterator[Overlay]:
        with safe_open(*args, **kwargs) as file:
            yield Overlay(file, metadata=lambda: {"format": "pt"})

    return (
        nullcontext() if is_at_least("transformers", "4.48") else substituted(modeling_utils, safe_open=open_as_torch)
    )


def packed_keys(keys: Collection[str]) -> list[str]:
    """One key for each packed layer. auto-gptq's Marlin layers call their tensors B and s."""
    return [key for key in keys if key.endswith(".qweight") or (key.endswith(".B") and f"{key[:-1]}s" in keys)]


def first_of(names: Iterable[str], shown: int = 3) -> str:
    listed = sorted(names)
    return ", ".join(listed[:shown]) + (f" and {len(listed) - shown} more" if len(listed) > shown else "")
