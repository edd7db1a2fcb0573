"""Finds a checkpoint's files, in a folder or on the Hub, and reads its tensors."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from .dialects import DIALECTS

_PACKED_WEIGHTS = tuple({f".{dialect.tensor_names['qweight']}" for dialect in DIALECTS.values()})
_SHARD = re.compile(r"-\d+-of-\d+\.(safetensors|bin)$")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Source:
    """A folder, or a repository on the Hub. `options` are those of the call of `from_pretrained`."""

    name: str | None
    options: Mapping[str, Any]
    fetch: Callable[[str, str], str | None]  # from the name and a file's to a local path, if there is such a file
    load_pickle: Callable[[str], dict[str, Tensor]]  # whether a pickle may be opened is for the caller to say

    def find(self, file: str) -> Path | None:
        path = None if self.name is None else self.fetch(self.name, file)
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

    def read_tensors(self, file: str) -> dict[str, Tensor] | None:
        """None if there is no such file."""
        if (path := self.find(file)) is None:
            return None
        try:
            return load_file(path) if path.suffix == ".safetensors" else self.load_pickle(str(path))
        except Exception as error:
            raise OSError(_why_unreadable(path, error)) from error

    def local_files(self, pattern: str) -> list[Path]:
        return list(Path(str(self.name), self.options.get("subfolder") or "").glob(pattern))

    def renamed(self, name: object) -> Source:
        return replace(self, name=str(name))

    def base_model(self) -> Source:
        """The source of the model that this adapter was trained on, or this one if it is no adapter's."""
        adapter = {} if self.read_json("config.json") else self.read_json("adapter_config.json")
        return replace(self, name=adapter.get("base_model_name_or_path", self.name))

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
            local = [path.name for path in self.local_files("*.safetensors")]
            is_whole = len(local) == 1 and (not _SHARD.search(local[0]) or "-of-00001." in local[0])
            files += local if is_whole and "safetensors" in kinds else []
        return list(dict.fromkeys(files))


@dataclass(frozen=True)
class Checkpoint:
    """`entry` is the weights' file or their index. The tensors are memory maps, which cost nothing until read."""

    entry: str
    tensors: Mapping[str, Tensor]

    @functools.cached_property
    def packed_layers(self) -> dict[str, dict[str, Tensor]]:
        """Each one's tensors. Packed words are integers: a dense model is free to call a tensor of floats `qweight`."""
        words = (key for key, tensor in self.tensors.items() if key.endswith(".s") or not tensor.is_floating_point())
        layers: dict[str, dict[str, Tensor]] = {layer: {} for layer in packed_layers(words)}
        for key, tensor in self.tensors.items():
            layer, _, name = key.rpartition(".")
            if layer in layers:
                layers[layer][name] = tensor
        return layers


def open_checkpoint(source: Source, base_names: Iterable[str], entry: str | None = None) -> Checkpoint:
    """Without an `entry`, takes the first of the usual names that is there."""
    if source.options.get("state_dict") is not None:
        return Checkpoint("", source.options["state_dict"])
    candidates = [entry] if entry else source.weight_files(base_names)
    for file in candidates:
        tensors = _read_shards(source, file) if file.endswith(".json") else source.read_tensors(file)
        if tensors is not None:
            return Checkpoint(file, tensors)
    if shards := [path.name for path in source.local_files("*-of-*") if _SHARD.search(path.name)]:
        raise OSError(f"{source.name} has the shard {first_of(shards)}, but not the index that lists all the shards.")
    raise OSError(f"{source.name} has no weights. It has none of {', '.join(candidates)}.")


def _read_shards(source: Source, index: str) -> dict[str, Tensor] | None:
    if source.find(index) is None:
        return None
    shard_of = source.read_json(index).get("weight_map")
    if not shard_of:
        raise OSError(f"{index} of {source.name} has no weight_map.")
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(shard_of.values())):
        found = source.read_tensors(shard)
        if found is None:
            held = [key for key in shard_of if shard_of[key] == shard]
            raise OSError(f"The shard {shard} is missing from {source.name}. It should hold {first_of(held)}.")
        tensors.update(found)
    if absent := [key for key in shard_of if key not in tensors]:
        raise OSError(f"{index} of {source.name} lists tensors that its shards lack: {first_of(absent)}.")
    return tensors


def _why_unreadable(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return f"{path} is a Git LFS pointer, not the file that it stands for. Run `git lfs pull` in its folder."
    return f"Cannot read {path}, which may be truncated or damaged: {error}"


def packed_layers(keys: Iterable[str]) -> list[str]:
    """The layers that have a packed weight among these keys. auto-gptq's Marlin layers call their tensors B and s."""
    keys = dict.fromkeys(keys)
    weights = [key for key in keys if key.endswith(_PACKED_WEIGHTS) or (key.endswith(".B") and f"{key[:-1]}s" in keys)]
    return [key.rpartition(".")[0] for key in weights]


def first_of(names: Iterable[str], shown: int = 3) -> str:
    listed = sorted(names)
    return ", ".join(listed[:shown]) + (f" and {len(listed) - shown} more" if len(listed) > shown else "")
