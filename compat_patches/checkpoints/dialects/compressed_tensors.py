"""The settings of compressed-tensors, which llm-compressor writes whatever algorithm chose the codes."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...formats import GptqLayout
from ...formats.storage import CompressedTensorsStorage, Storage
from .known_settings import names
from .scheme import LayerTensors, Scheme, is_table

_PACKED = "pack-quantized"
_BITS = (2, 4, 8)  # the other widths were packed in one way by early releases, and in another by later ones
_FUSED_INTO_WEIGHTS = ("weight_input", "weight_output")  # as the location of a transform

_KNOWN = names(
    "quant_method config_groups format ignore kv_cache_scheme sparsity_config moe_sparsity_config transform_config",
    "quantization_status global_compression_ratio version run_compressed dequantize",
)
_KNOWN_IN_GROUP = names("targets weights input_activations output_activations format")
_KNOWN_OF_WEIGHTS = names(
    "num_bits type symmetric strategy group_size block_structure actorder dynamic observer observer_kwargs",
    "scale_dtype zp_dtype",
)

Weights = Mapping[str, Any]  # a group's `weights`


class CompressedTensorsScheme(Scheme):
    method = title = "compressed-tensors"
    library, codes_name = "compressed_tensors", "weight_packed"
    tensor_names = CompressedTensorsStorage.tensor_names

    def out_of_scope(self) -> str | None:
        groups, sparsity = self.values.get("config_groups"), self.values.get("sparsity_config")
        if not groups or not is_table(groups):
            return "its config_groups describe no packed weights"
        if self.values.get("kv_cache_scheme"):
            return "its KV cache is quantized"
        if isinstance(sparsity, Mapping) and sparsity.get("format", "dense") != "dense":
            return f"its weights are stored as {sparsity['format']}"
        for name, group in groups.items():
            if group.get("input_activations") or group.get("output_activations"):
                return f"the activations of {name} are quantized"
            if (packing := group.get("format") or self.packing) != _PACKED:
                return f"the weights of {name} are stored as {packing}"
        return None

    def faults(self) -> Iterator[str]:
        yield from self._unknown(self.values, _KNOWN)
        if pruned := self.values.get("moe_sparsity_config"):
            yield self._fault("moe_sparsity_config", pruned, "and experts pruned by layer are not supported")
        if _applies_at_run_time(transforms := self.values.get("transform_config")):
            yield self._fault("transform_config", transforms, "and a transform of the activations is not supported")
        for name, group in self.values["config_groups"].items():
            yield from self._faults_of_group(f"config_groups.{name}.", group)

    def unsupported(self) -> str | None:
        for name, group in self.values["config_groups"].items():
            weights = group["weights"]
            if (bits := weights.get("num_bits", 8)) not in _BITS:
                return f"the weights of {name} have {bits} bits"
            if (strategy := _strategy(weights)) not in ("group", "channel"):
                return f"the weights of {name} have the strategy {strategy}"
            if str(weights.get("type", "int")).lower() != "int" or weights.get("dynamic"):
                return f"the weights of {name} are dynamic, or their type is not int"
            if any(target == "Embedding" or "embed_tokens" in target for target in group["targets"]):
                return f"{name} packs an Embedding"
        return None

    @property
    def packing(self) -> str:
        return str(self.values.get("format"))

    @property
    def writer(self) -> str:
        return f"compressed-tensors {self.values.get('version', '')}".strip()

    def storage(self, layer: str, in_features: int, out_features: int, tensors: LayerTensors) -> Storage:
        """Targets name the writer's modules, which a file may call otherwise. Then the group that fits is meant."""
        candidates = [_storage(weights, in_features, out_features, tensors) for weights in self._candidates(layer)]
        fitting = (each for each in candidates if len(candidates) == 1 or _fits(each, tensors))
        return next(fitting, candidates[0])

    def has_act_order(self, layer: str) -> bool:
        return all(map(_has_act_order, self._candidates(layer)))

    def _candidates(self, layer: str) -> list[Weights]:
        """A target that is the layer's name comes before a pattern, and a pattern before a class."""
        by_name, patterns = self._targets
        named = by_name.get(layer) or next((weights for pattern, weights in patterns if pattern.match(layer)), None)
        if named:
            return [named]
        groups = sorted(self.values["config_groups"].values(), key=lambda group: group["targets"] != ["Linear"])
        return [group["weights"] for group in groups]

    @functools.cached_property
    def _targets(self) -> tuple[dict[str, Weights], list[tuple[re.Pattern[str], Weights]]]:
        groups = self.values["config_groups"].values()
        targets = {target: group["weights"] for group in groups for target in group["targets"]}
        return targets, [(re.compile(text[3:]), targets[text]) for text in sorted(targets) if text.startswith("re:")]

    def _faults_of_group(self, within: str, group: Mapping[str, Any]) -> Iterator[str]:
        yield from self._unknown(group, _KNOWN_IN_GROUP, within)
        targets, weights = group.get("targets"), group.get("weights")
        if not isinstance(targets, list) or not all(map(_is_target, targets)):
            yield self._fault(f"{within}targets", targets, "but must list names, classes and regular expressions")
        if not isinstance(weights, Mapping):
            yield self._fault(f"{within}weights", weights, "but must say how the weights are quantized")
            return
        yield from self._unknown(weights, _KNOWN_OF_WEIGHTS, f"{within}weights.")
        if type(weights.get("num_bits", 8)) is not int:
            yield self._fault(f"{within}weights.num_bits", weights["num_bits"], "but must be a whole number")
        if weights.get("symmetric", True) not in (True, False):
            yield self._fault(f"{within}weights.symmetric", weights["symmetric"], "but must be true or false")
        if _strategy(weights) == "group":
            yield from self._group_size_faults(f"{within}weights.group_size", weights.get("group_size"))


def _storage(weights: Weights, in_features: int, out_features: int, tensors: LayerTensors) -> Storage:
    size = weights["group_size"] if _strategy(weights) == "group" else -1
    size = in_features if size == -1 else min(size, in_features)
    zero_point, g_idx = tensors.get("weight_zero_point"), tensors.get("weight_g_idx")
    if zero_point is not None:  # early releases also saved those of symmetric weights, which are 0
        zero_point_type: torch.dtype | None = zero_point.dtype
    else:
        zero_point_type = None if weights.get("symmetric", True) else torch.int32
    # -1 is what a g_idx holds until the layer is calibrated, and stands for the plain order.
    has_g_idx = _has_act_order(weights) if g_idx is None else g_idx.is_meta or not bool((g_idx == -1).all())
    layout = GptqLayout(weights.get("num_bits", 8), in_features, out_features, size, zero_offset=0)
    return CompressedTensorsStorage(layout, zero_point_type, has_g_idx)


def _fits(storage: Storage, tensors: LayerTensors) -> bool:
    return all(name in tensors and tensors[name].shape == spec.shape for name, spec in storage.specs().items())


def _strategy(weights: Weights) -> str:
    size = weights.get("group_size")
    return str(weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")).lower()


def _has_act_order(weights: Weights) -> bool:
    """The other orders, `weight` and `static`, leave each group's inputs side by side."""
    return str(weights.get("actorder")).lower() in ("group", "dynamic", "true")


def _is_target(target: object) -> bool:
    try:
        return isinstance(target, str) and (not target.startswith("re:") or bool(re.compile(target[3:])))
    except re.error:
        return False


def _applies_at_run_time(transforms: Any) -> bool:
    """Anything but a list of transforms that are already multiplied into the weights."""
    if not transforms:
        return False
    try:
        schemes = transforms["config_groups"].values()
        return any(step["location"] not in _FUSED_INTO_WEIGHTS for scheme in schemes for step in scheme["apply"])
    except (KeyError, TypeError, AttributeError):
        return True
