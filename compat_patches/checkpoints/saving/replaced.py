"""Which of a folder's files belong to the model that a save replaces, and which would be loaded in place of the new."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..dialects import Scheme
from ..files import first_of, open_checkpoint
from ..limits import MAX_INDEX_BYTES
from ..settings import contradictions, declared_in, method_of, nested_in, read_scheme
from ..source import ADAPTER_CONFIG, CONFIG, SETTINGS_FILES, Source, lone_weights, names_from, usual_names

_ALL_SETTINGS = (*SETTINGS_FILES, "hf_quant_config.json")  # the last is ModelOpt's, which vLLM reads
_DAMAGED = (OSError, ValueError, AttributeError, LookupError, TypeError)
_WEIGHTS = (".safetensors", ".bin")


class _Model:
    """What a folder's config.json describes. Damaged settings describe the files of the usual names."""

    def __init__(self, folder: Path) -> None:
        self.source = Source(str(folder), {}, lambda path: torch.load(path, "meta", weights_only=True))
        self.files = {path.name for path in folder.iterdir() if path.is_symlink() or path.is_file()}
        self.config: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        self.scheme: Scheme | None = None
        with suppress(*_DAMAGED):
            self.config = self.source.read_json(CONFIG)
            self.settings = declared_in(self.config) or nested_in(self.config)
            self.scheme = (read_scheme(self.source, self.settings) or [None])[0]
            # Settings in a file of their own may have been left with a dense model, and are then not that model's.
            if self.scheme and not self.settings:
                is_packed = open_checkpoint(self.source, self.scheme.base_names).by_layer().packed_layers
                self.scheme = self.scheme if is_packed else None

    def weights(self, variant: str | None) -> set[str]:
        """A name that the settings give comes first, and an index before a single file."""
        if CONFIG not in self.files:
            return set()
        usual = usual_names(variant)
        names = [usual[1], usual[0], usual[3], usual[2]]
        if not variant:
            bases = self.scheme.base_names if self.scheme else []
            given = [base for base in bases if self.scheme and base in self.scheme.values.values()]
            names = [str(self.config.get("transformers_weights")), *names_from(given), *names, *names_from(bases)]
            # With no other quantized weights in sight, a load takes the only file. A variant's has a second dot.
            names += [name for name in lone_weights(list(self.files)) if self.scheme and name.count(".") == 1]
        found: set[str] = set()
        for name in filter(self.files.__contains__, names):
            if name.endswith(_WEIGHTS):
                return {*found, name}
            if ".index." in name:  # transformers leaves one behind when it saves a single file over shards
                found.add(name)
                if shards := self._shards(name):
                    return found | shards
        return found

    def settings_files(self) -> set[str]:
        is_quantized = CONFIG in self.files and (self.settings or self.scheme)
        return self.files.intersection(_ALL_SETTINGS) if is_quantized else set()

    def _shards(self, index: str) -> set[str]:
        with suppress(*_DAMAGED):
            listed = self.files.intersection(self.source.read_json(index, MAX_INDEX_BYTES)["weight_map"].values())
            return {name for name in listed if name.endswith(_WEIGHTS)}
        return set()


def holds_quantized_model(folder: Path) -> bool:
    with suppress(OSError):
        model = _Model(folder)
        return bool(model.settings or (model.scheme and model.weights(None)))
    return False


def files_to_remove(folder: Path, staged: Path, variant: str | None) -> set[str]:
    """Raises FileExistsError if the save would destroy another model, or a load would not then give the new one."""
    old, new = _Model(folder), _Model(staged)
    removed, written, usual = old.weights(variant), new.weights(variant), usual_names(variant)
    place = next((number for number, name in enumerate(usual) if name in written), None)
    if place is None and written and removed.isdisjoint(usual):
        removed &= written  # auto-gptq names a file after its settings, so that a folder can hold several

    if place == 0 and usual[1] in removed:
        removed.add(usual[0])  # a single file beside an index is what loads, so it is what the caller means to replace
    rivals = set(usual if place is None else usual[: place + 1])  # those that come first, and the same name
    if variant and old.weights(None):
        _require_same_settings(old, new, variant)
    else:
        removed |= old.settings_files()
        rivals.update(SETTINGS_FILES if new.settings else ())
    if new.scheme and not variant:
        rivals.update(name for name in new.scheme.preferred_files if name not in written)
    if not (new.settings and CONFIG in old.files):  # a packed model may be the adapter's base
        rivals.add(ADAPTER_CONFIG)
    if in_the_way := (rivals & old.files) - removed:
        raise FileExistsError(
            f"Cannot save the model in {folder}: it holds {first_of(in_the_way)}, which is no part of a model that its "
            f"{CONFIG} describes, and would be lost or be loaded in place of the new one. Nothing was changed. "
            "Move that away, or choose another folder."
        )
    return removed


def _require_same_settings(old: _Model, new: _Model, variant: str) -> None:
    """Variants share one config.json."""
    settings = [model.scheme.values if model.scheme else model.settings for model in (old, new)]
    kinds = {(method_of(values), model.scheme and model.scheme.packing) for values, model in zip(settings, (old, new))}
    if len(kinds) > 1 or any(contradictions(dict(zip("ab", settings)))):
        raise FileExistsError(
            f"Cannot save the variant {variant} in {old.source.name}: the model there is quantized otherwise, and "
            f"could not be read with the new {CONFIG}. Nothing was changed. Choose another folder."
        )
