"""Looks at what a call of `from_pretrained` names, before any model is built."""

from __future__ import annotations

import heapq
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from compat_patches.checkpoints.checks import refuse
from compat_patches.checkpoints.dialects import Scheme
from compat_patches.checkpoints.files import Checkpoint, Reader, open_checkpoint, read_file, shards_in, weight_files
from compat_patches.checkpoints.limits import read_json
from compat_patches.checkpoints.patterns import faults_of_patterns
from compat_patches.checkpoints.settings import declared_in, method_of, nested_in, read_scheme, values_of
from compat_patches.checkpoints.source import CONFIG, SETTINGS_FILES, Source, Unreachable
from compat_patches.checkpoints.values import faults_in_values

from ..._shared.hub import base_model, source_for
from .upstream import asks_for_upstream


class NotOurs(NamedTuple):
    """A checkpoint that is dense, or that only transformers' own loader may read."""

    reason: str
    source: Source
    settings: Mapping[str, Any] = {}
    is_certain: bool = True  # False if the Hub was not asked for settings in files of their own


@dataclass(frozen=True)
class Found:
    """A checkpoint of one of our dialects. Its weights are not fetched before `checkpoint` is read."""

    source: Source
    declared: dict[str, Any]  # the settings that transformers sees in the model's config
    requested: dict[str, Any]  # the caller's `quantization_config`
    scheme: Scheme
    contradictions: list[str]
    entry: str | None  # the weights' file, if the config or the caller names it
    read: Reader

    @cached_property
    def checkpoint(self) -> Checkpoint:
        checkpoint = open_checkpoint(self.source, self.scheme.base_names, self.entry, self.read)
        with suppress(OSError, ValueError):  # the caller has brought a config
            checkpoint = replace(checkpoint, config=self.source.read_json(CONFIG))
        return checkpoint.by_layer()

    def kept_files(self) -> dict[str, Any]:
        """The content of each, by its name."""
        kept = {}
        for name in self.scheme.kept_files:
            with suppress(OSError, ValueError):  # config.json has the settings, or we would not be here
                kept[name] = self.source.read_json(name)
        return {name: content for name, content in kept.items() if content}

    def faults_of_settings(self) -> list[str]:
        """The patterns come first, since the dialect compiles them."""
        return [*self.contradictions, *(list(faults_of_patterns(self.scheme.values, ())) or self.scheme.faults())]

    def with_weights(self) -> Found:
        """Fetches them, and lets them settle how they are packed where the settings leave that in doubt.

        Raises if a pattern is too slow, or if a settings file that cannot be fetched might decide the packing.
        """
        doubt = None
        try:
            self.source.find(SETTINGS_FILES[0])
        except Unreachable as error:
            doubt = error
        layers = {key.rpartition(".")[0] for key in self.checkpoint.tensors}
        refuse(*faults_of_patterns(self.scheme.values, layers))
        if self.scheme.unsupported():
            return self
        if doubt and not self.scheme.is_packing_certain and not self._bears_out(self.scheme):
            raise doubt
        # A file that says another packing than config.json implies may have been left by the folder's earlier model.
        own = type(self.scheme)(self.declared)
        is_in_doubt = self.declared and not own.is_packing_certain and own.packing != self.scheme.packing
        if is_in_doubt and not any(own.faults()) and self._bears_out(own):
            return replace(self, scheme=own)
        return self

    def faults_of_values(self) -> list[str]:
        return [] if self.scheme.unsupported() else list(faults_in_values(self.checkpoint, self.scheme))

    def _bears_out(self, scheme: Scheme) -> bool:
        """Judged by the three smallest layers."""
        layers = self.checkpoint.packed_layers
        for layer in heapq.nsmallest(3, layers, key=lambda key: sum(t.numel() for t in layers[key].values())):
            values = self.checkpoint.read(f"{layer}.{name}" for name in layers[layer]).values()
            if not scheme.is_borne_out_by(layer, dict(zip(layers[layer], values))):
                return False
        return True


def find_packed(source: Source, read: Reader = read_file, may_guess: bool = False) -> Found | NotOurs:
    """`may_guess` that a model on the Hub is dense if its config says so, which spares a dense load two requests."""
    config, request = source.options.get("config"), source.options.get("quantization_config")
    if source.options.get("gguf_file"):
        return NotOurs("it is a GGUF file", source)
    try:
        if not hasattr(config, "to_dict"):  # the Auto classes have read it, and followed an adapter to its model
            source = base_model(source)
            config = _read_config(source, config)
        declared, requested = declared_in(config), declared_in({"quantization_config": request})
        settings = declared or nested_in(config)
    except (OSError, ValueError, AttributeError):  # whatever is wrong with it, transformers will say
        return NotOurs("its config cannot be read", source, is_certain=source.failure is None)
    if may_guess and source.is_remote and not settings and not requested:
        return NotOurs("it is not quantized", source, is_certain=False)

    entry = values_of(config).get("transformers_weights")
    if os.path.isfile(path := Path(source.name or "")):
        source, entry = source_for(path.parent, source.options), path.name
    # Settings elsewhere may have been left with a dense model, so only the tensors can tell.
    try:
        scheme, contradictions = read_scheme(source, settings) or (None, [])
    except (OSError, ValueError):
        if declared or _has_packed_layers(lambda: open_checkpoint(source, (), entry, read)):
            raise
        scheme, contradictions = None, []
    if entry is not None and (settings or scheme):
        source.require_inside(entry, "transformers_weights")
    if scheme is None:
        reason = f"its method is {method_of(settings)}" if settings else "it is not quantized"
        return _not_ours(reason, source, settings, entry)
    if why := scheme.out_of_scope() or asks_for_upstream(scheme, declared, source.options):
        return _not_ours(why, source, settings, entry)
    found = Found(source, declared, requested, scheme, contradictions, entry, read)
    is_packed = declared or _has_packed_layers(lambda: found.checkpoint)
    return found if is_packed else NotOurs("it is not quantized", source)


def _read_config(source: Source, name: Any) -> dict[str, Any]:
    """`name` is the caller's `config`: a file, a folder, a name on the Hub, or None."""
    if name is not None and os.path.isfile(name):
        return read_json(Path(name))
    return (source_for(name, source.options) if name else source).read_json(CONFIG)


def _not_ours(reason: str, source: Source, settings: Mapping[str, Any], entry: str | None) -> NotOurs:
    """transformers 4 follows the names in a folder's index wherever they lead. The Hub's client does not."""
    if settings and not source.is_remote:
        entry = entry or next(filter(source.find, weight_files(source, [])), "")
        if entry.endswith(".json") and source.find(entry):
            shards_in(source, entry)
    return NotOurs(reason, source, settings)


def _has_packed_layers(open_it: Callable[[], Checkpoint]) -> bool:
    try:
        return bool(open_it().by_layer().packed_layers)
    except OSError:
        return False
