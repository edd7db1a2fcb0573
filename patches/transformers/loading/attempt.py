"""One run of transformers' `from_pretrained`, watched from inside by hooks.py."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from compat_patches.checkpoints.checks import faults_of_fit, faults_of_gaps, refuse
from compat_patches.checkpoints.dialects import DIALECTS
from compat_patches.checkpoints.dropped import Load, faults_of_dense_load, faults_of_scales, may_have_dropped_scales
from compat_patches.checkpoints.files import Checkpoint
from compat_patches.checkpoints.patterns import faults_of_patterns
from compat_patches.checkpoints.settings import method_of
from compat_patches.checkpoints.tensor_files import list_tensors
from compat_patches.editor import Function
from compat_patches.passes.prepare import prepare

from ..._shared.hub import load_pickle
from ..._shared.scoped import setting
from .names import is_new_head, names_in_model
from .parallel import awaits_broadcast
from .quantizer import PackedQuantizer
from .release import release

_ZERO_POINTS = ("weight_zero_point", "input_zero_point", "output_zero_point")

current_attempt: ContextVar[Attempt | None] = ContextVar("attempt", default=None)


class Attempt:
    """For a model that is dense, or quantized by a method that is not ours. It only checks what the load did.

    `settings` are the checkpoint's. `on_codes` is called before any weight is read, if the files seem to hold codes.
    """

    quantizer: PackedQuantizer | None = None  # which takes the place of the one that transformers would pick

    def __init__(
        self, options: dict[str, Any], settings: Mapping[str, Any], on_codes: Callable[[], None] | None = None
    ) -> None:
        # transformers pops from the dictionaries that it is given, and there may be a second attempt.
        self.options = {key: copy.copy(value) if type(value) is dict else value for key, value in options.items()}
        self._settings, self._on_codes, self._has_quantizer = settings, on_codes, False
        self._returned: Any = None
        self._files: list[str] = []

    def run(self, load: Function) -> Any:
        default_dtype = torch.get_default_dtype()
        try:
            with setting(current_attempt, self):
                loaded = load(**self.options)
        except Exception:
            torch.set_default_dtype(default_dtype)  # transformers leaves it changed
            raise
        if self._returned is not None:
            refuse(*self._faults(loaded[0] if isinstance(loaded, tuple) else loaded))
        return loaded

    def before_quantizer(self, model: Any) -> None:
        """Called with the empty model, before a quantizer matches the settings' patterns against its names."""
        self._has_quantizer = True
        if self.quantizer is None:
            refuse(*faults_of_patterns(self._settings, (path for path, _ in model.named_modules())))

    def load_weights(self, load: Function, call: inspect.BoundArguments) -> Any:
        """Called in place of `_load_pretrained_model`, which is `load`."""
        if self._returned is not None:  # this time, an adapter's weights
            return load(*call.args, **call.kwargs)
        self._returned = self._load_weights(load, call)
        return self._returned

    def _load_weights(self, load: Function, call: inspect.BoundArguments) -> Any:
        files = call.arguments.get("checkpoint_files") or call.arguments.get("resolved_archive_file") or []
        self._files = [files] if isinstance(files, str) else list(files)
        if self._on_codes and _has_codes(call.arguments.get("loaded_keys") or _keys_in(self._files)):
            self._on_codes()
        return load(*call.args, **call.kwargs)

    def _faults(self, model: Any) -> Iterator[str]:
        outcome = release.read_outcome(self._returned)
        load = Load(model, outcome.missing, outcome.unexpected, method_of(self._settings), self._has_quantizer)
        yield from faults_of_dense_load(load)
        if self._settings or may_have_dropped_scales(outcome.unexpected):
            checkpoint = self._list_checkpoint()
            yield from faults_of_scales(load, checkpoint, names_in_model(model, checkpoint.tensors, self.options))
        if self._settings:
            # compressed-tensors gives symmetric layers zero points of 0, and saves none.
            never_saved = tuple(set(_ZERO_POINTS) - {key.rpartition(".")[2] for key in checkpoint.tensors})
            missing = (name for name in outcome.missing if not name.endswith(never_saved))
            yield from faults_of_gaps(name for name in missing if not is_new_head(model, name))

    def _list_checkpoint(self) -> Checkpoint:
        tensors, unread = dict(self.options.get("state_dict") or {}), {}
        for path in map(Path, self._files):
            if path.suffix == ".safetensors":
                listed = list_tensors(path)
                tensors.update(listed)
                unread.update(dict.fromkeys(listed, path))
            elif path.suffix == ".bin":
                with suppress(Exception):  # it needs `weights_only=False`, which is the caller's to give
                    tensors.update(load_pickle(str(path)))
        return Checkpoint("", {key: value for key, value in tensors.items() if torch.is_tensor(value)}, unread)


class PackedAttempt(Attempt):
    """For a checkpoint that one of our dialects reads, with our quantizer or with transformers' own."""

    def __init__(
        self,
        options: dict[str, Any],
        settings: Mapping[str, Any],
        checkpoint: Checkpoint,
        quantizer: PackedQuantizer | None = None,
    ) -> None:
        super().__init__(options, settings)
        self._checkpoint, self.quantizer = checkpoint, quantizer

    def run(self, load: Function) -> Any:
        with release.while_loading():
            loaded = super().run(load)
        prepare(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    def _load_weights(self, load: Function, call: inspect.BoundArguments) -> Any:
        if self.quantizer is not None:  # ours has made its layers to fit
            return self.quantizer.load_weights(load, call)
        model, checkpoint = call.arguments["model"], self._checkpoint
        names = names_in_model(model, checkpoint.tensors, self.options, checkpoint.config)
        refuse(*faults_of_fit(model, checkpoint, names, bool(self.options.get("ignore_mismatched_sizes"))))
        return load(*call.args, **call.kwargs)

    def _faults(self, model: Any) -> Iterator[str]:
        is_offloaded = {"cpu", "disk"} & set(map(str, getattr(model, "hf_device_map", {}).values()))
        may_be_empty = is_offloaded or awaits_broadcast()
        empty = [] if may_be_empty else [name for name, parameter in model.named_parameters() if parameter.is_meta]
        unloaded = {*release.read_outcome(self._returned).missing, *empty}
        return faults_of_gaps(name for name in unloaded if not is_new_head(model, name))


def _has_codes(keys: Iterable[str]) -> bool:
    """ModelOpt's are called `weight`, and are known by their scales."""
    endings = (".weight_scale", "_weight_scale", *{f".{dialect.codes_name}" for dialect in DIALECTS.values()})
    return any(key.endswith(endings) for key in keys)


def _keys_in(files: list[str]) -> Iterator[str]:
    for path in files:
        with suppress(OSError, ValueError):  # a pickle, or a file that transformers will refuse
            yield from list_tensors(Path(path))
