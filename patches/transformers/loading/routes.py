"""Chooses the loader for one call of `from_pretrained`.

transformers' own goes first, unless it is known to lack a package. It is stopped before it reads any weight if its
layers do not fit the checkpoint. If it is stopped or fails, and the checkpoint is AWQ or GPTQ, ours takes the call.
"""

from __future__ import annotations

import contextlib
import copy
import gc
from contextvars import ContextVar
from typing import Any

import torch

from compat_patches.editor import Function
from compat_patches.messages import log

from .checkpoint import (
    Checkpoint,
    Source,
    open_checkpoint,
    packed_keys,
    read_keys,
    read_tensors,
    tolerating_missing_metadata,
)
from .checks import check_complete, check_fit
from .names import names_in_model
from .quantizer import PackedQuantizer
from .settings import METHODS, Settings, declared_in, method_of, read_settings
from .upstream import obstacle

_PARALLEL_OPTIONS = ("tp_plan", "device_mesh", "distributed_config")
current: ContextVar[Attempt | None] = ContextVar("attempt", default=None)
_last_load = ""


class Attempt:
    """One run of transformers' `from_pretrained`, with our quantizer or with whichever it picks."""

    def __init__(self, options: dict[str, Any], quantizer: PackedQuantizer | None = None) -> None:
        self.quantizer, self._options = quantizer, options
        self.is_packed = quantizer is not None
        self._outcome: Any = None

    def run(self, load: Function) -> Any:
        # transformers pops from the dictionaries that it is given, and leaves the default dtype changed if it fails.
        options = {key: copy.copy(value) if type(value) is dict else value for key, value in self._options.items()}
        token, default_dtype = current.set(self), torch.get_default_dtype()
        try:
            loaded = load(**options)
        except Exception:
            torch.set_default_dtype(default_dtype)
            raise
        finally:
            current.reset(token)
        if self.is_packed and self._outcome:
            model, first = loaded[0] if isinstance(loaded, tuple) else loaded, self._outcome[0]
            check_complete(model, first.missing_keys if hasattr(first, "missing_keys") else self._outcome[1])
        return loaded

    def load_weights(self, model: Any, files: list[str], load: Function) -> Any:
        if self._outcome is not None:  # an adapter's weights
            return load()
        if self.quantizer is None:
            self._check_upstream(model, files)
        outcome = load()
        # transformers 5.0 returns one record. The others return a tuple, with the index of what is on disk in it.
        self._outcome = outcome if isinstance(outcome, tuple) else (outcome, outcome.disk_offload_index)
        if self.quantizer is not None:
            self.quantizer.repair(model, next((part for part in self._outcome if isinstance(part, dict)), {}))
        return outcome

    def _check_upstream(self, model: Any, files: list[str]) -> None:
        method = getattr(model, "quantization_method", None)
        self.is_packed = method in METHODS and bool(declared_in(model.config)) and self._is_prequantized(model)
        if method is None:
            with contextlib.suppress(Exception):  # a damaged file of a dense model is for transformers to report
                self.is_packed = any(packed_keys(read_keys(file)) for file in files)
        if self.is_packed and files:
            tensors = {key: tensor for file in files for key, tensor in read_tensors(file).items()}
            check_fit(model, tensors, names_in_model(model, tensors, self._options.get("key_mapping")))

    @staticmethod
    def _is_prequantized(model: Any) -> bool:
        """Given a GPTQConfig and a dense checkpoint, transformers loads it as it is and then quantizes."""
        return any(hasattr(module, "qweight") for module in model.modules())


def our_quantizer() -> PackedQuantizer | None:
    attempt = current.get()
    return attempt.quantizer if attempt else None


def route(load: Function, name: Any, options: dict[str, Any]) -> Any:
    """`load(**options)` is transformers' `from_pretrained` for this name."""
    source, config = Source(name, options), options.get("config")
    declared = declared_in(config) if hasattr(config, "to_dict") else None
    settings = read_settings(source, declared) if declared else None
    reason = settings and _known_obstacle(settings, declared or {})
    if settings is None or not reason:
        try:
            attempt = Attempt(options)
            loaded = attempt.run(load)
        except Exception as error:
            if declared is None:
                source = Source(config, options) if config else source.followed()
                declared = declared_in(source.read_json("config.json"))
                source = Source(name, options).followed()
            settings = settings or read_settings(source, declared)
            if settings is None or not (declared or _holds_packed_layers(source, settings)):
                raise
            reason = f"it stopped with {type(error).__name__}: " + str(error).strip().partition("\n")[0]
        else:
            if attempt.is_packed:
                _note(f"transformers' loader served {name}")
            return loaded
        del attempt
        gc.collect()  # the model that it had begun
    return _load_with_ours(load, source, settings, reason)


def describe_routes() -> str:
    routes = [
        f"{method.upper()} goes to our loader, since transformers' cannot serve: {reason}"
        if (reason := obstacle(method))
        else f"{method.upper()} goes to transformers' loader, and to ours if that fails or does not fit the checkpoint"
        for method in METHODS
    ]
    return "; ".join(filter(None, [*routes, _last_load]))


def _known_obstacle(settings: Settings, declared: dict[str, Any]) -> str | None:
    if settings.packing != Settings({**declared, "quant_method": settings.method}).packing:
        return "config.json does not name the packing"
    return obstacle(settings.method)


def _holds_packed_layers(source: Source, settings: Settings) -> bool:
    """A file of settings may have been left beside a dense model."""
    return bool(packed_keys(open_checkpoint(source, settings.base_names).tensors))


def _load_with_ours(load: Function, source: Source, settings: Settings, reason: str) -> Any:
    options = dict(source.options)
    if unsupported := settings.unsupported() or next(
        (f"{key} is set" for key in _PARALLEL_OPTIONS if options.get(key)), ""
    ):
        raise ValueError(
            f"Cannot load {source.name}: {unsupported}, which compat_patches does not support. "
            f"transformers' own loader cannot serve either: {reason}"
        )
    try:
        checkpoint = open_checkpoint(source, settings.base_names)
        _check_request(settings, checkpoint, declared_in({"quantization_config": options.get("quantization_config")}))
        quantizer = PackedQuantizer(settings, checkpoint, options.get("key_mapping"))
        del checkpoint
        # Packed tensors are buffers, which accelerate would otherwise keep on the GPU when it offloads their layer.
        options = {"offload_buffers": True, **options, "quantization_config": quantizer.quantization_config}
        options.pop("low_cpu_mem_usage", None)  # our layers start empty, which transformers 4 fills only with it
        with tolerating_missing_metadata():
            loaded = Attempt(options, quantizer).run(load)
    except ValueError as error:
        error.args = (f"Cannot load {source.name}: {error}",)
        raise
    _note(f"our loader served {source.name}, since transformers' could not: {reason}")
    return loaded


def _check_request(settings: Settings, checkpoint: Checkpoint, requested: dict[str, Any]) -> None:
    if not packed_keys(checkpoint.tensors):
        raise ValueError(f"the config contradicts the tensors: it says {settings.method.upper()}, and none is packed")
    if requested and method_of(requested) != settings.method:
        raise ValueError(
            f"it is quantized with {settings.method}, but quantization_config is for {method_of(requested)}"
        )


def _note(text: str) -> None:
    global _last_load
    _last_load = text
    log(text)
