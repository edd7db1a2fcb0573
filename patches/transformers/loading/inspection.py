"""Takes the steps of a load up to the first weight, and collects the faults at which a load would stop."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AutoHfQuantizer

import compat_patches
from compat_patches.checkpoints.build import PackedLayer
from compat_patches.checkpoints.checks import faults_of_gaps, refuse
from compat_patches.checkpoints.dropped import Load, faults_of_dense_load, faults_of_scales
from compat_patches.checkpoints.files import Checkpoint, open_checkpoint
from compat_patches.checkpoints.limits import faults_of_counts
from compat_patches.checkpoints.patterns import faults_of_patterns
from compat_patches.checkpoints.settings import declared_in, method_of
from compat_patches.checkpoints.source import ADAPTER_CONFIG, CONFIG, Source, Unreachable
from compat_patches.engine.settings import active
from compat_patches.kernels import WeightSpec, describe_back_end, triton
from compat_patches.passes.memory import free_bytes
from compat_patches.record import APPLIED

from ..._shared.hub import HubSource, base_model, require_base_in_reach, source_for
from .found import Found, NotOurs, find_packed
from .headers import NoHeader, read_header_only
from .names import names_in_model, unfilled
from .release import release
from .route import faults_of_route, why_not_upstream
from .skeleton import make_skeleton

_PATCH, _OURS, _UPSTREAM = "transformers.load-quantized", "compat_patches", "transformers"
_UPSTREAM_GOES_FIRST = "it has the packages that it needs. Ours takes over if its layers do not fit the checkpoint"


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
    weight_bytes: int | None = None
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
            _require_config(source)
            base = base_model(source)
            require_base_in_reach(name, base.name)
            _require_config(base)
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


def _require_config(source: Source) -> None:
    try:
        config = source.find(CONFIG) or source.find(ADAPTER_CONFIG)
    except Unreachable as error:
        raise OSError(f"{source.name} is not a folder. {error}") from None
    if config is None:
        raise OSError(f"{source.name} has no config.json.")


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

    status = next(status for status in compat_patches.status() if status.id == _PATCH)
    if isinstance(found, NotOurs):
        _inspect_for_upstream(source, checkpoint, found.reason, result)
    elif status.state != APPLIED:
        _inspect_for_upstream(source, checkpoint, f"{_PATCH} is {status.state}: {status.reason}", result)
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
        quantizer: Any = AutoHfQuantizer.from_config(_config(source).quantization_config, pre_quantized=True)
        quantizer.validate_environment(device_map=None, torch_dtype=None, dtype=None, weights_only=True)
    else:
        model = _empty_model(source)
        names, held = names_in_model(model, checkpoint.tensors, {}), model.state_dict()
        unexpected = [key for key, name in names.items() if name not in held]
        load = Load(model, unfilled(model, set(names.values())), unexpected, method, has_quantizer=False)
        result.faults += [*faults_of_dense_load(load), *faults_of_scales(load, checkpoint, names)]


def _inspect_packed(found: Found, result: Inspection) -> None:
    scheme, checkpoint = found.scheme, found.checkpoint
    result.format, result.writer = f"{scheme.title} ({scheme.packing})", scheme.writer
    result.faults += (of_settings := found.faults_of_settings())
    if of_settings != found.contradictions:
        result.unchecked.append("the tensors, which can only be judged by sound settings")
        return
    if checkpoint.tensors:
        scheme = (found := found.with_weights()).scheme
        result.format = f"{scheme.title} ({scheme.packing})"
        result.faults += [] if of_settings else found.faults_of_values()
    reason = why_not_upstream(found)
    result.loader = _OURS if reason else _UPSTREAM
    result.loader_reason = f"transformers' loader is passed over: {reason}" if reason else _UPSTREAM_GOES_FIRST
    if not checkpoint.tensors:
        return
    if reason:
        result.faults += faults_of_route(found, reason)
    if unsupported := scheme.unsupported():
        result.loader = None if reason else _UPSTREAM
        result.unchecked.append(f"whether the tensors fit the model, since {unsupported}")
        return

    model = _empty_model(found.source)
    names, layers, faults, _ = make_skeleton(model, checkpoint, scheme, {})
    packed = {f"{name.rpartition('.')[0]}.weight" for key, name in names.items() if _is_packed(key, checkpoint)}
    gaps = unfilled(model, {*names.values(), *packed, *release.merged_names(model, names.values())})
    result.faults += [*faults, *faults_of_gaps(gaps)]
    result.weight_bytes = sum(checkpoint.tensors[key].nbytes for key in names)
    kinds = Counter(_kind(layer, scheme.has_act_order(layer.key)) for layer in layers)
    result.layers = [{**dict(kind), "count": count} for kind, count in kinds.most_common()]
    if reason:
        result.kernels = _our_kernels(layers, scheme.tensor_names["scales"])
    else:
        result.kernels = ["the one that transformers' loader picks. COMPAT_PATCHES_KERNELS=triton takes ours"]


def _is_packed(key: str, checkpoint: Checkpoint) -> bool:
    return key.rpartition(".")[0] in checkpoint.packed_layers


def _kind(layer: PackedLayer, act_order: bool) -> tuple[tuple[str, Any], ...]:
    layout = layer.storage.layout
    size = layout.group_size if layout.groups > 1 else -1
    return ("bits", layer.storage.bits), ("group_size", size), ("act_order", act_order)


def _our_kernels(layers: Iterable[PackedLayer], scales: str) -> list[str]:
    """For inputs of the scales' dtype, on the first GPU."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    kinds = dict.fromkeys((layer.storage.layout, layer.tensors[scales].dtype) for layer in layers)
    specs = [WeightSpec(layout, False, False, (torch.int32, dtype), device) for layout, dtype in kinds]
    obstacles = dict.fromkeys(triton.obstacle(spec, spec.dtypes[1], active.kernels) for spec in specs)
    return [f"plain torch runs, because {each}" if each else describe_back_end(active.kernels) for each in obstacles]


def _config(source: Source) -> Any:
    options = {"trust_remote_code": source.options["trust_remote_code"]}
    if isinstance(source, HubSource):
        options.update(revision=source.revision, local_files_only=source.is_offline or bool(source.failure))
    return transformers.AutoConfig.from_pretrained(str(source.name), **options)


def _empty_model(source: Source) -> Any:
    """Of the class that saved the checkpoint."""
    config = _config(source)
    own_classes = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")]
    saved_by: Any = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    with torch.device("meta"):
        if saved_by is not None and isinstance(config, saved_by.config_class):
            return saved_by._from_config(config)
        auto_class = getattr(transformers, max(own_classes, key=len, default="AutoModelForCausalLM"))
        return auto_class.from_config(config, trust_remote_code=source.options["trust_remote_code"])


def _gpu(index: int) -> dict[str, Any]:
    free, total = free_bytes(torch.device("cuda", index)), torch.cuda.mem_get_info(index)[1]
    return {"name": torch.cuda.get_device_name(index), "free_bytes": free, "total_bytes": total}


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).replace("`trust_remote_code=True`", "--trust-remote-code") or repr(error)
