"""Chooses the loader for one call of `from_pretrained`, from the settings and the names of the tensors.

A dense model, and a method that is not ours, go to transformers untouched. So does a packed checkpoint that its own
loader is expected to read, since a compiled extension may then run it. Every other one goes to our loader.
"""

from __future__ import annotations

import gc
from typing import Any, NamedTuple

import torch

from compat_patches.checkpoints.dialects import DIALECTS, Scheme
from compat_patches.checkpoints.files import Checkpoint, Source, open_checkpoint
from compat_patches.checkpoints.settings import declared_in, method_of, read_scheme
from compat_patches.editor import Function
from compat_patches.engine.messages import latest_note, note

from ..._shared.hub import source_for
from .attempt import Attempt, PackedAttempt
from .quantizer import PackedQuantizer
from .release import release
from .upstream import misreading, missing_requirement

_PARALLEL_OPTIONS = ("tp_plan", "device_mesh", "distributed_config")


class _Found(NamedTuple):
    source: Source
    declared: dict[str, Any]  # the settings in the model's config
    scheme: Scheme
    checkpoint: Checkpoint


def route(load: Function, name: Any, options: dict[str, Any]) -> Any:
    """`load(**options)` is transformers' `from_pretrained` for this name."""
    found = _find_packed(name, options)
    if found is None:
        return Attempt(options).run(load)
    reason = missing_requirement(found.scheme.method) or misreading(found.scheme, found.declared, found.checkpoint)
    if reason is None:
        try:
            loaded = PackedAttempt(options, found.checkpoint).run(load)
        except Exception as error:  # the last resort: upstream has more ways to fail than can be foreseen
            if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or _names_an_option(error, options):
                raise
            reason = f"it stopped with {type(error).__name__}: " + str(error).strip().partition("\n")[0]
        else:
            note("loader", f"transformers' loader read {name}")
            return loaded
        gc.collect()  # the model that it had begun
    return _load_with_ours(load, found, options, reason)


def describe_routes() -> str:
    routes = [
        f"{method.upper()} goes to our loader, since transformers' cannot run: {reason}"
        if (reason := missing_requirement(method))
        else f"{method.upper()} goes to transformers' loader, and to ours if that does not fit the checkpoint"
        for method in DIALECTS
    ]
    return "; ".join(filter(None, [*routes, latest_note("loader")]))


def _find_packed(name: Any, options: dict[str, Any]) -> _Found | None:
    """None for a checkpoint that is none of our business. Whatever is wrong with that, transformers will say."""
    config, source = options.get("config"), source_for(name, options)
    if options.get("gguf_file"):
        return None
    try:
        if not hasattr(config, "to_dict"):  # the Auto classes have read it, and followed an adapter to its model
            source = source.base_model()
            config = (source_for(config, options) if config else source).read_json("config.json")
        declared = declared_in(config)
    except (OSError, AttributeError):
        return None
    if declared:
        scheme = read_scheme(source, declared)
        return _Found(source, declared, scheme, open_checkpoint(source, scheme.base_names)) if scheme else None

    # A file of settings may have been left beside a dense model, so only the tensors can tell.
    try:
        scheme = read_scheme(source, declared)
    except OSError:
        if _packed_checkpoint(source, []):
            raise
        return None
    checkpoint = scheme and _packed_checkpoint(source, scheme.base_names)
    return _Found(source, declared, scheme, checkpoint) if scheme and checkpoint else None


def _packed_checkpoint(source: Source, base_names: list[str]) -> Checkpoint | None:
    try:
        checkpoint = open_checkpoint(source, base_names)
    except OSError:
        return None
    return checkpoint if checkpoint.packed_layers() else None


def _names_an_option(error: Exception, options: dict[str, Any]) -> bool:
    return isinstance(error, TypeError) and any(f"keyword argument '{key}'" in str(error) for key in options)


def _load_with_ours(load: Function, found: _Found, options: dict[str, Any], reason: str) -> Any:
    source, _, scheme, checkpoint = found
    parallel = next((f"{key} is set" for key in _PARALLEL_OPTIONS if options.get(key)), None)
    if unsupported := scheme.unsupported() or parallel:
        raise ValueError(
            f"Cannot load {source.name}: {unsupported}, which compat_patches does not support. "
            f"transformers' own loader cannot read it either: {reason}"
        )
    try:
        _check_request(scheme, checkpoint, declared_in({"quantization_config": options.get("quantization_config")}))
        quantizer = PackedQuantizer(scheme, checkpoint, options.get("key_mapping"))
        # Packed tensors are buffers, which accelerate would otherwise keep on the GPU when it offloads their layer.
        options = {"offload_buffers": True, **options, "quantization_config": quantizer.quantization_config}
        options.pop("low_cpu_mem_usage", None)  # our layers start empty, which transformers 4 fills only with it
        with release.while_loading():
            loaded = PackedAttempt(options, checkpoint, quantizer).run(load)
    except ValueError as error:
        error.args = (f"Cannot load {source.name}: {error}",)
        raise
    note("loader", f"our loader read {source.name}, since transformers' could not: {reason}")
    return loaded


def _check_request(scheme: Scheme, checkpoint: Checkpoint, requested: dict[str, Any]) -> None:
    if not checkpoint.packed_layers():
        raise ValueError(f"the config contradicts the tensors: it says {scheme.method.upper()}, and none is packed")
    if requested and method_of(requested) != scheme.method:
        raise ValueError(f"it is quantized with {scheme.method}, but quantization_config is for {method_of(requested)}")
