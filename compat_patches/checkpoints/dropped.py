"""Judges a load by a loader that is not ours, of any method: did each quantized layer get what it needed?

Codes without their scales look like weights, so a loader that drops the scales returns a model that writes nonsense.
This knows no format. It goes by the tensors' types, and by the words that all formats use in their names.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .checks import faults_of_dropping
from .dialects import DIALECTS
from .files import Checkpoint, first_of, split_key

_DECODES_A_WEIGHT = re.compile(r"scale|zero|absmax|quant_map|offset|g_idx|bias|SCB")
# These round activations or the KV cache, or only describe the weight. A layer is right without them.
_OPTIONAL = re.compile(r"(^|_)(input|output|act|activation|[qkv]|kv|prob)_(global_)?(scale|zero)|shape$|format$")
_NO_CODES = ("bias", "mask", "ids", "index", "idx", "shape")
_SECOND_SCALES = ("weight_global_scale", "weight_scale_2")  # NVFP4's, by compressed-tensors and by ModelOpt
_LARGEST_FP4 = 6


class Load(NamedTuple):
    model: nn.Module
    missing: Collection[str]  # the model's tensors that got no values
    unexpected: Collection[str]  # the checkpoint's that found no place
    method: str | None  # as the config names it
    has_quantizer: bool  # whether the loader knows that method


def may_have_dropped_scales(unexpected: Collection[str]) -> bool:
    return any("scale" in key.rpartition(".")[2] for key in unexpected)


def faults_of_dense_load(load: Load) -> Iterator[str]:
    """A weight that is missing may have been there after all, but packed."""
    codes, keys = {"B", *(dialect.codes_name for dialect in DIALECTS.values())}, list(map(split_key, load.unexpected))
    marlin = {layer for layer, name in keys if name == "s"}
    layers = {layer for layer, name in keys if name in codes and (name != "B" or layer in marlin)}
    layers.intersection_update(name.removesuffix(".weight") for name in load.missing)
    for fault in faults_of_dropping(load.model, [f"{layer}.{name}" for layer, name in keys if layer in layers]):
        yield fault if load.method else f"quantization_config is null or missing in config.json, so {fault}"


def faults_of_scales(load: Load, checkpoint: Checkpoint, names: Mapping[str, str]) -> Iterator[str]:
    """`names` maps the checkpoint's keys to the model's."""
    modules, unexpected = dict(load.model.named_modules()), set(load.unexpected)
    layers: dict[str, dict[str, str]] = defaultdict(dict)  # the keys of each one's tensors
    for key, name in names.items():
        path = name.rpartition(".")[0].removesuffix(".weight")
        if path in modules or _stacked_into(path, modules):
            layers[path][name[len(path) + 1 :]] = key
    dropped, without_scales, stacks = [], [], defaultdict(list)
    for path, keys in layers.items():
        used = {name for name, key in keys.items() if not {key, names[key]} & unexpected}
        codes = {name for name in used if _holds_codes(name, checkpoint.tensors[keys[name]])}
        if codes:
            dropped += [keys[name] for name in keys.keys() - used if _is_needed(name, keys[name], load, checkpoint)]
            is_table = isinstance(modules.get(path), nn.Embedding)  # which may be a plain cast to FP8
            if load.method and not is_table and _lacks_scales(keys, codes, load, checkpoint):
                without_scales.append(path)
            if "weight_global_scale" in used and path not in modules:
                stacks[_stacked_into(path, modules)].append(keys)
    for path, experts in stacks.items():
        if _lost_global_scales(modules[path], experts, checkpoint):
            dropped += [keys["weight_global_scale"] for keys in experts]
    if dropped:
        yield f"{_who(load)} drops these tensors, without which their layers' weights are wrong: {first_of(dropped)}"
    if without_scales:
        yield f"the checkpoint lacks the scales of these quantized layers: {first_of(without_scales)}"


def _who(load: Load) -> str:
    if load.method is None:
        return "quantization_config is null or missing in config.json, so transformers"
    if load.has_quantizer:
        return f"transformers' loader for {load.method}"
    return f"neither compat_patches nor transformers reads the method {load.method}, and transformers"


def _stacked_into(path: str, modules: Collection[str]) -> str:
    """The module that holds all the experts of a block together, if this is the path of one expert's layer."""
    block, is_expert, _ = path.rpartition(".experts.")
    return f"{block}.experts" if is_expert and f"{block}.experts" in modules else ""


def _holds_codes(name: str, tensor: Tensor) -> bool:
    is_narrow = tensor.element_size() == 1 or not tensor.is_floating_point()
    return tensor.dim() > 1 and is_narrow and not name.endswith(_NO_CODES) and not _DECODES_A_WEIGHT.search(name)


def _is_needed(name: str, key: str, load: Load, checkpoint: Checkpoint) -> bool:
    if _OPTIONAL.search(name) or "scale" in name:
        return not _OPTIONAL.search(name)
    if load.method is None or (load.has_quantizer and not _DECODES_A_WEIGHT.search(name)):
        return False
    values = checkpoint.read([key])[key]
    if values.is_meta:
        return True
    # Zero points or a bias of 0, and inputs in their plain order, change nothing.
    return bool((values.flatten().diff() < 0).any() if name.endswith("g_idx") else values.float().any())


def _lacks_scales(keys: Mapping[str, str], codes: set[str], load: Load, checkpoint: Checkpoint) -> bool:
    others = {name for name in keys.keys() - codes if name != "bias" and not _OPTIONAL.search(name)}
    if len(codes) > 1 or not codes <= {"weight", "weight_packed"}:
        return False
    dtype = checkpoint.tensors[keys[min(codes)]].dtype
    if not others:  # where no quantizer expects a scale, FP8 may be a plain cast
        return load.has_quantizer or not dtype.is_floating_point
    scale = checkpoint.tensors.get(keys.get("weight_scale", ""))
    is_nvfp4 = dtype == torch.uint8 and scale is not None and str(scale.dtype).endswith("e4m3fn")
    return is_nvfp4 and others.isdisjoint(_SECOND_SCALES)


def _lost_global_scales(stacked: nn.Module, experts: list[dict[str, str]], checkpoint: Checkpoint) -> bool:
    """transformers takes these as it stacks NVFP4 experts, and may not apply them. The weights' size tells."""
    held = dict(stacked.named_parameters())
    if any("scale" in name for name in held):
        return False
    values = checkpoint.read(keys["weight_global_scale"] for keys in experts).values()
    largest = _LARGEST_FP4 * torch.finfo(torch.float8_e4m3fn).max / min(float(value.min()) for value in values)
    weights = [weight.detach() for name, weight in held.items() if "bias" not in name]
    return any(weight.is_meta or not float(weight.abs().max()) <= 1.1 * largest for weight in weights)
