"""Takes the steps of a load up to the first weight, and collects the faults at which a load would stop."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AutoHfQuantizer

import compat_patches
from compat_patches.checkpoints.build import PackedLayer
from compat_patches.checkpoints.checks import faults_of_dense_load, faults_of_gaps
from compat_patches.checkpoints.files import Checkpoint, Source, open_checkpoint
from compat_patches.checkpoints.settings import declared_in, method_of
from compat_patches.engine.settings import active
from compat_patches.kernels import WeightSpec, describe_back_end, triton
from compat_patches.record import APPLIED

from ..._shared.hub import source_for
from .found import Found, find_packed
from .headers import HeadersOnly, NoHeader
from .names import unfilled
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
    result = Inspection(name, gpus=list(map(_gpu, range(torch.cuda.device_count()))))
    source = source_for(name, {"revision": revision, "trust_remote_code": trust_remote_code})
    if not os.path.isdir(name):
        source = HeadersOnly(**vars(source))
    try:
        _require_config(source)
        _inspect(source.base_model(), result)
    except Exception as error:  # a load would stop at it too
        result.faults.append(_one_line(error))
    result.faults = list(dict.fromkeys(result.faults))
    return result


def _require_config(source: Source) -> None:
    try:
        config = source.find("config.json") or source.find("adapter_config.json")
    except (OSError, ValueError) as error:
        raise OSError(f"{source.name} is not a folder, and cannot be had from the Hub: {error}") from None
    if config is None:
        raise OSError(f"{source.name} has no config.json.")


def _inspect(source: Source, result: Inspection) -> None:
    try:
        found = find_packed(source)
        checkpoint = open_checkpoint(source, []) if isinstance(found, str) else found.checkpoint
    except (OSError, NoHeader) as error:  # the settings can still be judged
        (result.unchecked if isinstance(error, NoHeader) else result.faults).append(_one_line(error))
        found, checkpoint = (
            find_packed(replace(source, options={**source.options, "state_dict": {}})),
            Checkpoint("", {}),
        )
    if checkpoint.tensors:
        result.weight_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if any(tensor.is_meta for tensor in checkpoint.tensors.values()):
        result.unchecked.append("the values of the tensors, since only their headers were read")

    status = next(status for status in compat_patches.status() if status.id == _PATCH)
    if isinstance(found, str) or status.state != APPLIED:
        reason = found if isinstance(found, str) else f"{_PATCH} is {status.state}: {status.reason}"
        _inspect_for_upstream(source, checkpoint, reason, result)
    else:
        _inspect_packed(found, result)


def _inspect_for_upstream(source: Source, checkpoint: Checkpoint, reason: str, result: Inspection) -> None:
    """For a model that our loader leaves alone."""
    settings = declared_in(source.read_json("config.json"))
    result.format, result.loader, result.loader_reason = method_of(settings) or "dense", _UPSTREAM, reason
    if settings:
        result.unchecked.append("whether the tensors fit the model, which is for transformers' loader to say")
        quantizer: Any = AutoHfQuantizer.from_config(_config(source).quantization_config, pre_quantized=True)
        quantizer.validate_environment(device_map=None, torch_dtype=None, dtype=None, weights_only=True)
    else:
        model = _empty_model(source)
        result.faults += faults_of_dense_load(model, unfilled(model, checkpoint.tensors), checkpoint.tensors)


def _inspect_packed(found: Found, result: Inspection) -> None:
    scheme, checkpoint = found.scheme, found.checkpoint
    result.format, result.writer = f"{scheme.title} ({scheme.packing})", scheme.writer
    result.faults += found.faults()
    if any(scheme.faults()):
        result.unchecked.append("the tensors, which can only be judged by sound settings")
        return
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
    names, layers, faults = make_skeleton(model, checkpoint, scheme, None)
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
    options = {key: source.options[key] for key in ("revision", "trust_remote_code")}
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
    free, total = torch.cuda.mem_get_info(index)
    return {"name": torch.cuda.get_device_name(index), "free_bytes": free, "total_bytes": total}


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).replace("`trust_remote_code=True`", "--trust-remote-code") or repr(error)
