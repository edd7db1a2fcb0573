"""Finds a checkpoint's weights among its files, and its packed layers among its tensors."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..formats.storage import CODES
from .dialects import DIALECTS
from .dialects.row_formats import GLOBAL_SCALES, SCALES
from .limits import MAX_INDEX_BYTES, MAX_NAME_LENGTH
from .source import SHARD, Source, Unreachable, lone_weights, names_from, usual_names
from .stacks import Origin, is_narrow, pieces_of_stacks
from .tensor_files import copy_tensors, list_tensors, map_tensors, unreadable

Reader = Callable[[Source, str], "Checkpoint | None"]  # of one file. None if there is no such file


@dataclass(frozen=True)
class Checkpoint:
    """`entry` is the weights' file or their index. A tensor is a memory map, or is on the meta device until `read`."""

    entry: str
    tensors: Mapping[str, Tensor]
    unread: Mapping[str, Path] = field(default_factory=dict)  # the file of each that is on the meta device
    config: Mapping[str, Any] = field(default_factory=dict)  # the content of config.json
    origins: Mapping[str, Origin] = field(default_factory=dict)  # of the tensors that no file has under these keys

    @functools.cached_property
    def packed_layers(self) -> dict[str, dict[str, Tensor]]:
        """Each one's tensors, by their names within it."""
        owners: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in self.tensors.items():
            layer, name = split_key(key)
            owners[layer][name] = tensor
        tests = {dialect.is_packed_layer for dialect in DIALECTS.values()}
        return {layer: tensors for layer, tensors in owners.items() if any(test(tensors) for test in tests)}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """These tensors with their values."""
        tensors, by_file = {key: self.tensors[key] for key in keys}, defaultdict(list)
        for key in tensors.keys() & self.unread.keys():
            by_file[self.unread[key]].append(key)
        for path, held in by_file.items():
            stored = copy_tensors(path, {self.origin(key).key for key in held})
            tensors.update({key: self.origin(key).take(stored[self.origin(key).key]) for key in held})
        return tensors

    def origin(self, key: str) -> Origin:
        return self.origins.get(key) or Origin(key)

    def by_layer(self) -> Checkpoint:
        """With the tensors as our layers hold them: stacks are taken apart, and codes are never called `weight`."""
        if self.origins:
            return self
        origins = dict(pieces_of_stacks(self.tensors, interleaves=self.config.get("model_type") == "gpt_oss"))
        moved = {origin.key for origin in origins.values()}
        for key in [key for key in self.tensors if key.endswith(".weight") and key not in moved]:
            layer = key.removesuffix(".weight")
            is_cast = "embed" in key and not any(f"{layer}.{name}" in self.tensors for name in SCALES)
            if is_narrow(self.tensors[key]) and not is_cast:  # a table may be a plain cast to FP8
                origins[f"{layer}.{CODES}"] = Origin(key)
                moved.add(key)
        if not origins:
            return self
        tensors = {key: tensor for key, tensor in self.tensors.items() if key not in moved}
        tensors.update({key: origin.take(self.tensors[origin.key]) for key, origin in origins.items()})
        unread = {key: path for key, path in self.unread.items() if key not in moved}
        unread.update({key: self.unread[origin.key] for key, origin in origins.items() if origin.key in self.unread})
        return _with_all_but_the_matrices(replace(self, tensors=tensors, unread=unread, origins=origins))


@functools.cache
def packed_names() -> frozenset[str]:
    """What any dialect calls a tensor of a packed layer."""
    of_dialects = (name for dialect in DIALECTS.values() for name in dialect.tensor_names.values())
    return frozenset([*of_dialects, *SCALES, *GLOBAL_SCALES])


def split_key(key: str) -> tuple[str, str]:
    """The layer, and the tensor's name in it. That has a dot of its own only if a dialect says so."""
    layer, _, name = key.rpartition(".")
    outer, _, inner = layer.rpartition(".")
    return (outer, f"{inner}.{name}") if f"{inner}.{name}" in packed_names() else (layer, name)


def read_file(source: Source, file: str) -> Checkpoint | None:
    if (path := source.find(file)) is None:
        return None
    is_safetensors = path.suffix == ".safetensors"
    if is_safetensors and sys.platform == "win32":  # which charges a map in full against RAM and the page file
        return Checkpoint(file, tensors := list_tensors(path), dict.fromkeys(tensors, path))
    try:
        return Checkpoint(file, map_tensors(path) if is_safetensors else source.load_pickle(str(path)))
    except Exception as error:
        if is_safetensors:
            list_tensors(path)  # which raises if the fault is the file's, and not the system's
            raise OSError(f"Cannot read {path}: {error}") from None
        with path.open("rb") as opened:
            raise unreadable(path, opened.read(8), error) from None


def open_checkpoint(
    source: Source, base_names: Iterable[str] = (), entry: str | None = None, read: Reader = read_file
) -> Checkpoint:
    """Without an `entry`, takes the first of the possible names that is there."""
    if source.options.get("state_dict") is not None:
        return Checkpoint("", source.options["state_dict"])
    tried, base_names = [], list(base_names)
    for file in [entry] if entry else weight_files(source, base_names):
        try:
            checkpoint = _read_shards(source, file, read) if file.endswith(".json") else read(source, file)
        except Unreachable:  # without the Hub, the cache may still hold the weights under a later name
            checkpoint = None
        if checkpoint is not None:
            if len(longest := max(checkpoint.tensors, key=len, default="")) > MAX_NAME_LENGTH:
                raise ValueError(
                    f"the name of the tensor {longest[:80]}... is longer than the limit, {MAX_NAME_LENGTH}"
                )
            return _with_all_but_the_matrices(checkpoint)
        tried.append(file)
    if source.failure:
        raise source.failure
    for base in base_names:
        source.require_inside(base, "model_file_base_name")
    if shards := list(filter(SHARD.search, source.list_files())):
        raise OSError(f"{source.name} has the shard {first_of(shards)}, but not the index that lists all the shards.")
    raise OSError(f"{source.name} has no weights. It has none of {', '.join(tried)}.")


def weight_files(source: Source, base_names: list[str]) -> Iterator[str]:
    """What the weights, or their index, may be called: first in transformers' order, then by `base_names`."""
    safe, variant = source.options.get("use_safetensors"), source.options.get("variant")
    kinds = tuple(kind for kind, refused in (("safetensors", safe is False), ("bin", safe)) if not refused)
    yield from usual_names(variant, kinds)
    if not variant:
        yield from names_from([base for base in dict.fromkeys(base_names) if source.is_inside(base)], kinds)
        yield from lone_weights(source.list_files()) if "safetensors" in kinds else ()


def shards_in(source: Source, index: str) -> dict[str, str]:
    """The file that holds each tensor."""
    shard_of = source.read_json(index, MAX_INDEX_BYTES).get("weight_map")
    if not shard_of or not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise OSError(f"{index} of {source.name} has no weight_map from the tensors' names to files.")
    for shard in set(shard_of.values()):
        source.require_inside(shard, index)
    return shard_of


def _read_shards(source: Source, index: str, read: Reader) -> Checkpoint | None:
    if source.find(index) is None:
        return None
    shard_of = shards_in(source, index)
    tensors: dict[str, Tensor] = {}
    unread: dict[str, Path] = {}
    for shard in sorted(set(shard_of.values())):
        try:
            found = read(source, shard)
        except Unreachable as error:  # the index is there, so no other name will do
            raise OSError(str(error)) from error.__cause__
        if found is None:
            held = [key for key in shard_of if shard_of[key] == shard]
            raise OSError(f"The shard {shard} is missing from {source.name}. It should hold {first_of(held)}.")
        tensors.update(found.tensors)
        unread.update(found.unread)
    if absent := [key for key in shard_of if key not in tensors]:
        raise OSError(f"{index} of {source.name} lists tensors that its shards lack: {first_of(absent)}.")
    return Checkpoint(index, tensors, unread)


def _with_all_but_the_matrices(checkpoint: Checkpoint) -> Checkpoint:
    """Reads what the checks look at, such as scales and zero points. Codes and dense matrices are the bulk."""
    if not checkpoint.unread:
        return checkpoint
    codes = {dialect.codes_name for dialect in DIALECTS.values()}
    small = {f"{key}.{name}" for key, names in checkpoint.packed_layers.items() for name in names.keys() - codes}
    small.update(key for key, tensor in checkpoint.tensors.items() if tensor.dim() < 2)
    unread = {key: path for key, path in checkpoint.unread.items() if key not in small}
    return replace(checkpoint, tensors={**checkpoint.tensors, **checkpoint.read(small)}, unread=unread)


def first_of(names: Iterable[str], shown: int = 3) -> str:
    listed = sorted(names)
    more = f" and {len(listed) - shown} more" if len(listed) > shown else ""
    return ", ".join(name[:MAX_NAME_LENGTH] for name in listed[:shown]) + more
