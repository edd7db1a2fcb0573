"""Takes the steps of a load up to the first weight, and collects the faults at which a load would stop."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.quantizers.auto import AutoHfQuantizer

from compat_patches.checkpoints.build import PackedLayer
from compat_patches.checkpoints.checks import faults_of_gaps, refuse
from compat_patches.checkpoints.dialects import Scheme
from compat_patches.checkpoints.dropped import Load, faults_of_dense_load, faults_of_scales
from compat_patches.checkpoints.files import Checkpoint, open_checkpoint
from compat_patches.checkpoints.limits import faults_of_counts
from compat_patches.checkpoints.patterns import faults_of_patterns
from compat_patches.checkpoints.settings import declared_in, method_of
from compat_patches.checkpoints.source import CONFIG, Source
from compat_patches.checkpoints.values import faults_in_codes
from compat_patches.formats import RowLayout
from compat_patches.formats.storage import CODES
from compat_patches.passes.memory import free_bytes

from ..._shared.hub import base_model, require_base_in_reach, source_for
from .described import config_of, empty_model, gguf_files, require_config
from .forecast import kernel_of_bitsandbytes, kernels_of, memory_of, obstacle_in_layers, speed_of_generate, why_off
from .found import Found, NotOurs, find_packed
from .headers import NoHeader, read_header_only
from .names import names_in_model, unfilled
from .release import release
from .route import faults_of_route, why_not_upstream, why_upstream
from .skeleton import make_skeleton
from .upstream import BY_A_LIBRARY, why_no_fallback

_PATCH, _OURS, _UPSTREAM = "transformers.load-quantized", "compat_patches", "transformers"


@dataclass
class Inspection:
    """The fields are keys of the command's JSON. One that could not be found out stays empty."""

    model: str
    format: str | None = None
    writer: str | None = None
    layers: list[dict[str, Any]] = field(default_factory=list)
    loader: str | None = None
    loader_reason: str | None = None
    kernels: list[str] = field(default_factory=list)
    weight_only: bool = False  # whether the settings round activations or the KV cache, and our layers do not
    generate: str | None = None
    weight_bytes: int | None = None  # in the files
    memory_bytes: int | None = None  # of the loaded model
    gpus: list[dict[str, Any]] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def inspect_model(name: str, revision: str | None, trust_remote_code: bool) -> Inspection:
    result = Inspection(name)
    try:
        result.gpus = list(map(_gpu, range(torch.cuda.device_count())))
    except (RuntimeError, AssertionError) as error:  # the driver counts cards that this torch cannot use
        result.unchecked.append(f"the GPUs, since CUDA cannot start: {_one_line(error)}")
    try:
        with _quiet():
            source = source_for(name, {"revision": revision, "trust_remote_code": trust_remote_code})
            if files := gguf_files(source):
                result.format, result.loader = "GGUF", _UPSTREAM
                result.loader_reason = f"it reads such a file, given `gguf_file={files[0]!r}`"
                result.unchecked.append("the file, which is for transformers and the package gguf to judge")
                return result
            require_config(source)
            base = base_model(source)
            require_base_in_reach(name, base.name)
            require_config(base)
            refuse(*faults_of_counts(base.read_json(CONFIG)))
            _inspect(base, result)
    except Exception as error:  # a load would stop at it too
        result.faults.append(_one_line(error))
    result.faults = list(dict.fromkeys(result.faults))
    return result


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers' warnings quote the config as it is, control characters and all."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _inspect(source: Source, result: Inspection) -> None:
    try:
        found = find_packed(source, read_header_only)
        if isinstance(found, Found):
            checkpoint = found.checkpoint
        else:
            entry = source.read_json(CONFIG).get("transformers_weights")
            checkpoint = open_checkpoint(source, [], entry, read_header_only)
    except (OSError, NoHeader) as error:  # the settings can still be judged
        (result.unchecked if isinstance(error, NoHeader) else result.faults).append(_one_line(error))
        source.options = {**source.options, "state_dict": {}}
        found, checkpoint = find_packed(source), Checkpoint("", {})
    if checkpoint.tensors:
        result.weight_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if any(tensor.is_meta and key not in checkpoint.unread for key, tensor in checkpoint.tensors.items()):
        result.unchecked.append("the values of the tensors, since only their headers were read")

    if isinstance(found, NotOurs):
        _inspect_for_upstream(source, checkpoint, found.reason, result)
    elif off := why_off(_PATCH):
        _inspect_for_upstream(source, checkpoint, off, result)
    else:
        _inspect_packed(found, result)


def _inspect_for_upstream(source: Source, checkpoint: Checkpoint, reason: str, result: Inspection) -> None:
    """For a model that our loader leaves alone."""
    settings = declared_in(source.read_json(CONFIG))
    method = method_of(settings)
    result.format, result.loader, result.loader_reason = method or "dense", _UPSTREAM, reason
    refuse(*faults_of_patterns(settings, {key.rpartition(".")[0] for key in checkpoint.tensors}))
    # From 4.49, transformers loads a model as dense if it does not know the method.
    is_known = getattr(AutoHfQuantizer, "supports_quant_method", lambda settings: True)
    if settings and is_known(settings):
        result.unchecked.append("whether the tensors fit the model, which is for transformers' loader to say")
        quantizer: Any = AutoHfQuantizer.from_config(config_of(source).quantization_config, pre_quantized=True)
        quantizer.validate_environment(device_map=None, torch_dtype=None, dtype=None, weights_only=True)
        if method == "bitsandbytes" and not why_off("bitsandbytes.fast-kernel"):
            result.kernels, result.memory_bytes = [kernel_of_bitsandbytes()], result.weight_bytes
            _add_speed(result, source, empty_model(source), None)
        else:
            _leave_to_upstreams_layers(result, is_expanded=method != "bitsandbytes")
    else:
        model = empty_model(source)
        names, held = names_in_model(model, checkpoint.tensors, {}), model.state_dict()
        unexpected = [key for key, name in names.items() if name not in held]
        load = Load(model, unfilled(model, set(names.values())), unexpected, method, has_quantizer=False)
        result.faults += [*faults_of_dense_load(load), *faults_of_scales(load, checkpoint, names)]
        result.memory_bytes = memory_of(model)


def _codes_in(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    return ((layer, tensors[CODES]) for layer, tensors in checkpoint.packed_layers.items() if CODES in tensors)


def _inspect_packed(found: Found, result: Inspection) -> None:
    scheme, checkpoint = found.scheme, found.checkpoint
    result.format, result.writer = _format(scheme), scheme.writer
    result.faults += (of_settings := found.faults_of_settings())
    if of_settings != found.contradictions:
        result.unchecked.append("the tensors, which can only be judged by sound settings")
        return
    if checkpoint.tensors:
        scheme = (found := found.with_weights()).scheme
        result.format = _format(scheme)
        result.faults += (
            [] if of_settings else [*found.faults_of_values(), *faults_in_codes(_codes_in(found.checkpoint))]
        )
    reason = why_not_upstream(found)
    result.loader = _OURS if reason else _UPSTREAM
    result.loader_reason = f"transformers' loader is passed over: {reason}" if reason else why_upstream(found)
    if not checkpoint.tensors:
        return
    may_fall_back = bool(reason) and not why_no_fallback(scheme, checkpoint)
    if may_fall_back and not checkpoint.packed_layers:
        _inspect_for_upstream(found.source, checkpoint, "none of its layers is packed", result)
        return
    if reason:
        result.faults += faults_of_route(found, reason)
    if unsupported := scheme.unsupported():
        result.loader = None if reason else _UPSTREAM
        result.unchecked.append(f"whether the tensors fit the model, since {unsupported}")
        return

    model = empty_model(found.source)
    names, layers, faults, lacks_places = make_skeleton(model, checkpoint, scheme, {})
    if lacks_places and may_fall_back:
        _inspect_for_upstream(found.source, checkpoint, f"for ours {faults[0]}", result)
        return
    packed = {f"{name.rpartition('.')[0]}.weight" for key, name in names.items() if _is_packed(key, checkpoint)}
    packed.update(f"{layer.path}.{name}" for layer in layers for name in layer.tensors)
    gaps = unfilled(model, {*names.values(), *packed, *release.merged_names(model, names.values())})
    result.faults += [*faults, *faults_of_gaps(gaps)]
    act_order = [scheme.has_act_order(layer.key) for layer in layers]
    kinds = Counter(map(_kind, layers, act_order))
    result.layers = [{**dict(kind), "count": count} for kind, count in kinds.most_common()]
    if not reason:
        _leave_to_upstreams_layers(result, is_expanded=scheme.method not in BY_A_LIBRARY)
        return
    result.weight_only = scheme.rounds_activations
    result.weight_bytes, result.memory_bytes = sum(checkpoint.tensors[key].nbytes for key in names), memory_of(model)
    result.kernels = kernels_of(layers, act_order, model.dtype)
    _add_speed(result, found.source, model, obstacle_in_layers(layers, act_order, model.dtype))


def _leave_to_upstreams_layers(result: Inspection, is_expanded: bool) -> None:
    result.kernels, result.memory_bytes = (
        ["those of transformers' loader run"],
        None if is_expanded else result.weight_bytes,
    )
    result.generate = "at transformers' usual speed, because its layers are not on our kernels"
    if is_expanded:
        result.unchecked.append("the memory, since transformers' loader may make the weights dense")


def _add_speed(result: Inspection, source: Source, model: Any, in_layers: str | None) -> None:
    with suppress(OSError, ValueError):  # a load prefers this file to config.json, and does without it
        if model.can_generate() and (saved := source.read_json("generation_config.json")):
            model.generation_config.use_cache = saved.get("use_cache", True)
    free = sum(gpu["free_bytes"] for gpu in result.gpus)
    result.generate = speed_of_generate(model, in_layers, will_fit=(result.memory_bytes or 0) <= free)


def _format(scheme: Scheme) -> str:
    return scheme.title if scheme.packing == scheme.method else f"{scheme.title} ({scheme.packing})"


def _is_packed(key: str, checkpoint: Checkpoint) -> bool:
    return key.rpartition(".")[0] in checkpoint.packed_layers


def _kind(layer: PackedLayer, act_order: bool) -> tuple[tuple[str, Any], ...]:
    layout = layer.storage.layout
    size = layout.group_size if layout.groups > 1 else -1
    kind = ("bits", layer.storage.bits), ("group_size", size), ("act_order", act_order)
    if not isinstance(layout, RowLayout):
        return kind
    return *kind, ("type", layout.name), ("block_rows", getattr(layout, "block_rows", 1) or -1)


def _gpu(index: int) -> dict[str, Any]:
    free, total = free_bytes(torch.device("cuda", index)), torch.cuda.mem_get_info(index)[1]
    return {"name": torch.cuda.get_device_name(index), "free_bytes": free, "total_bytes": total}


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).replace("`trust_remote_code=True`", "--trust-remote-code") or repr(error)
